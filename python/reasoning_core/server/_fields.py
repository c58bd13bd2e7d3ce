"""Decides what to do with a top-level field that a route does not have.

Routers add every field of the engine that they were written for, so a neutral value, which asks for
nothing, is accepted. Any other value of a known field is refused, since ignoring it would silently
change the result. A misspelt name is refused for the same reason.
"""

import difflib
import logging
from collections.abc import Collection, Mapping
from typing import Any

from ._bodies import Body, Chat, Text
from ._errors import Refusal, loggable

# No value of these fields changes a result on this server.
_HARMLESS = frozenset(
    """model user metadata store service_tier safety_identifier prediction verbosity
    prompt_cache_key prompt_cache_options prompt_cache_retention request_id rid session_id
    custom_labels stream_interval truncation_side mm_payload return_mm_kwargs
    routed_dp_rank data_parallel_rank disagg_prefill_dp_rank guided_decoding_backend
    return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask_b64""".split()  # noqa: SIM905
)
# These are the fields of OpenAI, vLLM and SGLang that this server lacks, grouped by their neutral
# values.
_NEUTRAL_VALUES: list[tuple[tuple[object, ...], str]] = [
    ((), "audio moderation web_search_options thinking task watermark repetition_detection"),
    ((), "truncate_prompt_tokens prompt_embeds input_ids sampling_logprobs_mode"),
    ((), "bootstrap_host bootstrap_port bootstrap_room max_dynamic_patch min_dynamic_patch"),
    (("", []), "suffix chat_template lora_path stop_regex custom_logit_processor structural_tag"),
    (("",), "guided_whitespace_pattern"),
    (([],), "functions allowed_token_ids bad_words documents logprob_token_ids logits_processors"),
    (({},), "vllm_xargs custom_params session_params kv_transfer_params ec_transfer_params"),
    (({},), "media_io_kwargs mm_processor_kwargs images_config video_config doc_split_options"),
    (("none", "auto"), "function_call"),
    ((False,), "use_beam_search early_stopping watermarking use_audio_in_video add_special_tokens"),
    ((False,), "return_hidden_states return_routed_experts return_weight_versions"),
    ((False,), "return_token_offsets return_prompt_text return_prompt_token_ids return_meta_info"),
    ((False,), "return_cached_tokens_details return_spec_tokens_details return_sampling_mask"),
    ((False,), "return_input_ids_in_sglext return_output_ids_in_sglext"),
    ((False,), "return_flat_raw_output_top_logprobs return_flat_raw_sampling_mask"),
    ((True,), "separate_reasoning stream_reasoning spaces_between_special_tokens"),
    ((0,), "routed_experts_start_len routed_experts_prompt_start"),
    ((1,), "length_penalty best_of"),
]
# If only another of our routes has a field, its neutral value is its default on that route.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    name: (field.default,) for kind in (Text, Chat) for name, field in kind.model_fields.items()
} | {name: values for values, names in _NEUTRAL_VALUES for name in names.split()}
# These are other APIs' names for our fields, which are too different to be found as misspellings.
_SYNONYMS = {
    "max_output_tokens": "max_tokens",
    "max_length": "max_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "num_return_sequences": "n",
    "thinking_budget": "thinking_token_budget",
    "enable_thinking": "chat_template_kwargs.enable_thinking",
}
_LONGEST_NAME = 64
# The count is limited, since each unknown field is compared with every real name.
_MOST_UNKNOWN = 32
_MOST_LOGGED = 1024


class FieldRule:
    """Filters the fields of request bodies. Any thread may call it."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()

    @staticmethod
    def unknown(given: Mapping[str, Any], kind: type[Body]) -> set[str]:
        """Returns the fields that no known API has. Each takes about a millisecond to check."""
        return given.keys() - kind.model_fields.keys() - _HARMLESS - _NEUTRAL.keys()

    def own_fields(self, given: Mapping[str, Any], kind: type[Body]) -> dict[str, Any]:
        """Returns the fields that the route has, and refuses any that cannot be ignored."""
        own = kind.model_fields.keys()
        if len(self.unknown(given, kind)) > _MOST_UNKNOWN:
            raise Refusal(400, f"a body has at most {_MOST_UNKNOWN} fields that no API has")
        for name, value in given.items():
            if value is not None and name not in own and name not in _HARMLESS:
                self._check(name, value, own)
        return {name: value for name, value in given.items() if name in own}

    def _check(self, name: str, value: object, own: Collection[str]) -> None:
        if name in _NEUTRAL:
            if value not in _NEUTRAL[name]:
                raise _unsupported(name, f"{name} is not supported.")
        elif meant := _near_miss(name, own):
            raise _unsupported(name, f"{name} is not supported. Did you mean {meant}?")
        else:
            self._log_once(name, "requests have the unknown field %s, which is ignored")

    def leave_out_tool(self, kind: str) -> None:
        self._log_once(kind, "requests have a tool of the type %s, which is left out")

    def _log_once(self, name: str, message: str) -> None:
        shown = name if name.isidentifier() and len(name) <= _LONGEST_NAME else "?"
        if (shown, message) not in self._logged and len(self._logged) < _MOST_LOGGED:
            self._logged.add((shown, message))
            logging.getLogger(__package__).warning(message, loggable(shown))


def _near_miss(name: str, own: Collection[str]) -> str | None:
    """Returns the real field that `name` differs from only by case, punctuation or a typo."""
    if name in _SYNONYMS and _SYNONYMS[name].partition(".")[0] in own:
        return _SYNONYMS[name]
    if len(name) > _LONGEST_NAME:
        return None
    real = {_letters(one): one for one in (*_NEUTRAL, *own)}
    typed = _letters(name)
    swaps = (typed[:i] + typed[i + 1] + typed[i] + typed[i + 2 :] for i in range(len(typed) - 1))
    close = difflib.get_close_matches(typed, real, n=1, cutoff=0.8)
    return next((real[one] for one in (*close, *swaps) if one in real), None)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _unsupported(name: str, message: str) -> Refusal:
    return Refusal(400, message, param=name, code="unsupported_parameter")
