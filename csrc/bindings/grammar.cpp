// Constraints by llguidance. Its Python package exports its C API, so no Python runs for a token,
// and it is not needed to build.
#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <mutex>

#include "base/fail.h"
#include "bindings/bindings.h"
#include "engine/core.h"

namespace reasoning_core::python {
namespace {

// LlgTokenizerInitV2, which has its size in it and so stays valid in later versions.
struct TokenizerSettings {
  std::size_t size = sizeof(TokenizerSettings);
  std::uint32_t vocab_size = 0;
  std::uint32_t eos = 0;
  const std::uint32_t* lengths = nullptr;
  const char* bytes = nullptr;
  const char* json = nullptr;
  bool assumes_text = false;
  void* tokenize = nullptr;
  bool tokenizes_greedily = true;  // So it forces no tokens, and allows every spelling of a text.
  void* user_data = nullptr;
  void* slices = nullptr;
  const Token* more_eos = nullptr;
  std::uint32_t more_eos_count = 0;
};

// The start of LlgConstraintInit, and ample room for the rest, which llguidance fills.
struct MatcherSettings {
  const void* tokenizer;
  std::uint32_t buffer_log_level;
  std::uint32_t stderr_log_level;
  std::array<std::uint64_t, 128> rest;
};

struct Library {
  // It is never unloaded.
  explicit Library(const std::string& path) {
    void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      function = library ? reinterpret_cast<Function*>(::dlsym(library, name)) : nullptr;
      if (!function)
        fail(ErrorCode::kState, path, " lacks ", name, ". Install llguidance 1.9 or later.");
    };
    find(new_tokenizer, "llg_new_tokenizer_v2");
    find(free_tokenizer, "llg_free_tokenizer");
    find(set_defaults, "llg_constraint_init_set_defaults");
    find(new_matcher, "llg_new_matcher");
    find(clone_matcher, "llg_clone_matcher");
    find(free_matcher, "llg_free_matcher");
    find(compute_mask, "llg_matcher_compute_mask_into");
    find(consume, "llg_matcher_consume_token");
    find(get_error, "llg_matcher_get_error");
  }

  void* (*new_tokenizer)(const TokenizerSettings*, char* error, std::size_t bytes) = nullptr;
  void (*free_tokenizer)(void*) = nullptr;
  void (*set_defaults)(MatcherSettings*, const void* tokenizer) = nullptr;
  void* (*new_matcher)(const MatcherSettings*, const char* kind, const char* source) = nullptr;
  void* (*clone_matcher)(const void*) = nullptr;
  void (*free_matcher)(void*) = nullptr;
  std::int32_t (*compute_mask)(void*, std::uint32_t* mask, std::size_t bytes) = nullptr;
  std::int32_t (*consume)(void*, std::uint32_t token) = nullptr;
  const char* (*get_error)(void*) = nullptr;
};

using Handle = std::unique_ptr<void, void (*)(void*)>;

Handle tokenizer_for(const Library& library, const Vocabulary& vocabulary) {
  std::string bytes;
  std::vector<std::uint32_t> lengths;
  for (const Piece& piece : vocabulary.pieces) {
    const std::size_t start = bytes.size();
    const auto token = static_cast<Token>(lengths.size());
    // This mark keeps a token from matching text.
    if (piece.kind == TokenKind::kSpecial || vocabulary.is_eos(token)) bytes += '\xff';
    bytes += piece.bytes;
    lengths.push_back(bytes.size() - start);
  }
  TokenizerSettings settings;
  settings.vocab_size = lengths.size();
  settings.lengths = lengths.data();
  settings.bytes = bytes.data();
  if (!vocabulary.eos.empty()) {
    settings.eos = vocabulary.eos.front();
    settings.more_eos = vocabulary.eos.data() + 1;
    settings.more_eos_count = vocabulary.eos.size() - 1;
  }
  std::array<char, 1024> error{};
  Handle tokenizer(library.new_tokenizer(&settings, error.data(), error.size()),
                   library.free_tokenizer);
  if (!tokenizer) fail(ErrorCode::kModel, "llguidance refuses this vocabulary: ", error.data());
  return tokenizer;
}

struct GrammarCompiler {
  GrammarCompiler(Engine& engine, const std::string& library_path)
      : library(library_path),
        tokenizer(tokenizer_for(library, core_of(engine).model().vocabulary)) {}

  Library library;
  Handle tokenizer;
};

class Grammar final : public Constraint {
 public:
  Grammar(std::shared_ptr<const GrammarCompiler> compiler, void* matcher)
      : compiler_(std::move(compiler)), matcher_(matcher, compiler_->library.free_matcher) {
    check();
  }

  std::unique_ptr<Constraint> clone() const override {
    const std::scoped_lock lock(cloning_);
    return std::make_unique<Grammar>(compiler_, compiler_->library.clone_matcher(matcher_.get()));
  }

  void allowed(std::span<std::uint32_t> mask) override {
    if (compiler_->library.compute_mask(matcher_.get(), mask.data(), mask.size_bytes()) == 0)
      return;
    check();
    fail(ErrorCode::kArgument, "llguidance gave no mask");
  }

  void accept(Token token) override {
    if (compiler_->library.consume(matcher_.get(), token) != 0) check();
  }

 private:
  // After the cause, a message has the parser's state and the whole grammar.
  void check() const {
    const char* error = compiler_->library.get_error(matcher_.get());
    if (!error) return;
    const std::string_view message = error;
    const std::size_t end = std::min({message.find("\n<state>"), message.find("\n   "), kLongest});
    fail(ErrorCode::kArgument, message.substr(0, end));
  }

  static constexpr std::size_t kLongest = 500;

  std::shared_ptr<const GrammarCompiler> compiler_;
  Handle matcher_;
  mutable std::mutex cloning_;
};

// llguidance recurses along chains of references, with no limit but the stack.
constexpr std::size_t kLeastStack = std::size_t{8} << 20;
constexpr std::size_t kStackForEachByte = 2048;

// Only as much of the stack as is used takes memory. `work` must not throw.
void run_with_stack(std::size_t bytes, std::function<void()> work) {
  pthread_attr_t attributes;
  ::pthread_attr_init(&attributes);
  ::pthread_attr_setstacksize(&attributes, bytes);
  pthread_t thread{};
  const auto run = [](void* given) -> void* {
    (*static_cast<std::function<void()>*>(given))();
    return nullptr;
  };
  const int error = ::pthread_create(&thread, &attributes, run, &work);
  ::pthread_attr_destroy(&attributes);
  if (error != 0) fail(ErrorCode::kCapacity, "there is no memory to compile so long a grammar");
  ::pthread_join(thread, nullptr);
}

std::shared_ptr<Constraint> compile(const std::shared_ptr<GrammarCompiler>& compiler,
                                    const std::string& lark) {
  MatcherSettings settings{};
  compiler->library.set_defaults(&settings, compiler->tokenizer.get());
  settings.buffer_log_level = settings.stderr_log_level = 0;
  void* matcher = nullptr;
  run_with_stack(kLeastStack + kStackForEachByte * lark.size(),
                 [&] { matcher = compiler->library.new_matcher(&settings, "lark", lark.c_str()); });
  return std::make_shared<Grammar>(compiler, matcher);
}

}  // namespace

void bind_grammar(py::module_& module) {
  const py::class_<Constraint, std::shared_ptr<Constraint>> constraint(module, "Constraint");
  py::class_<GrammarCompiler, std::shared_ptr<GrammarCompiler>>(module, "GrammarCompiler")
      .def(py::init([](Engine& engine, const std::string& library_path) {
        const WithoutGil released;
        return std::make_shared<GrammarCompiler>(engine, library_path);
      }))
      .def("compile", &compile, ReleasesGil());
}

}  // namespace reasoning_core::python
