"""The package's exceptions. The C++ extension looks them up in this module by name."""


class Error(Exception):
    """The base of everything that this package raises."""


class ArgumentError(Error, ValueError):
    """An argument or option is wrong. Nothing was started."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument has the wrong type, or an option's name is unknown."""


class ModelNotFoundError(Error, FileNotFoundError):
    """The model, or a file that it needs, could not be found or downloaded."""


class ModelError(Error, ValueError):
    """The checkpoint is damaged, or of a kind that is not supported."""


class CapacityError(Error, ValueError):
    """The request can never fit the model's context or the memory."""


class StateError(Error, RuntimeError):
    """The node is pruned, the tree or Generator is closed, or the process has forked."""


class BusyError(Error, RuntimeError):
    """The queue is full, or the disk cache is in use. Nothing was started; try again later."""


class QuotaError(Error, RuntimeError):
    """The tree or the namespace has no tokens left. Nothing was started."""


class StorageError(Error, OSError):
    """A disk cache, a saved tree or a value head cannot be read or written."""


class StorageNotFoundError(StorageError, FileNotFoundError):
    """There is no such saved tree or value head."""


class DeviceError(Error, RuntimeError):
    """The GPU that was asked for is missing or unsuitable, or failed its start-up check."""


class EngineError(Error, RuntimeError):
    """A step of the model failed. Unless a GPU faulted, the Generator can still be used."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""


def missing_extra(feature: str, extra: str, cause: ModuleNotFoundError) -> MissingExtraError:
    """Returns the error for a missing extra, with the pip command that installs it.

    The command names the extra's packages, since reinstalling this package would recompile it.
    """
    import shlex
    from importlib import metadata

    try:
        listed = [one.partition(";") for one in metadata.requires("reasoning-core") or ()]
    except metadata.PackageNotFoundError:
        listed = []
    wanted = [name.strip() for name, _, marker in listed if f'"{extra}"' in marker]
    command = shlex.join(["pip", "install", *(wanted or [f".[{extra}]"])])
    return MissingExtraError(f"{feature} needs {cause.name}, of the extra {extra}. Run: {command}")
