// This file implements constrained decoding with llguidance. The extension module of llguidance's
// Python package exports its C API, which we look up at run time. So no Python code runs for each
// token, and llguidance is not needed to build the engine.
//
// A "matcher" is llguidance's parser for one grammar, together with its state after some tokens.
#include <dlfcn.h>
#include <pthread.h>

#include <array>
#include <atomic>
#include <ctime>
#include <map>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "base/memory.h"
#include "bindings/bindings.h"
#include "engine/core.h"

namespace reasoning_core::python {
namespace {

// This struct has the layout of llguidance's LlgTokenizerInitV2. It starts with its own size, so it
// stays valid in later versions of llguidance.
struct TokenizerSettings {
  std::size_t size = sizeof(TokenizerSettings);
  std::uint32_t vocab_size = 0;
  std::uint32_t eos = 0;
  const std::uint32_t* lengths = nullptr;
  const char* bytes = nullptr;
  const char* json = nullptr;
  bool assumes_text = false;
  void* tokenize = nullptr;
  // With this set, llguidance forces no tokens, and allows every tokenisation of a text.
  bool tokenizes_greedily = true;
  void* user_data = nullptr;
  void* slices = nullptr;
  const Token* more_eos = nullptr;
  std::uint32_t more_eos_count = 0;
};

// This struct has the first fields of llguidance's LlgConstraintInit, and ample room for the other
// fields, which llguidance fills.
struct MatcherSettings {
  const void* tokenizer;
  std::uint32_t buffer_log_level;
  std::uint32_t stderr_log_level;
  std::array<std::uint64_t, 128> rest;
};

// A Library holds the functions of llguidance's C API.
struct Library {
  // Python must already have loaded the shared library at `path`. The library is never unloaded.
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
    // llguidance never matches a token that starts with the byte 0xff against text.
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

// An Account holds estimates of the bytes that one namespace's compiled grammars and their runs'
// matchers take.
struct Account {
  std::atomic<std::int64_t> compiled = 0;
  std::atomic<std::int64_t> matchers = 0;
};
constexpr std::int64_t kMostCompiledBytes = 160 << 20;
constexpr std::int64_t kMostMatcherBytes = 96 << 20;
// A matcher caches the states of its lexer, and does not report how many it has, so we estimate its
// memory from its CPU time. The patterns that create the most states add about this many bytes for
// each second of work.
constexpr double kMatcherBytesInSecond = 128e6;

struct GrammarCompiler {
  GrammarCompiler(Engine& engine, const std::string& library_path)
      : library(library_path),
        tokenizer(tokenizer_for(library, core_of(engine).model().vocabulary)) {}

  std::shared_ptr<Account> account_of(const std::string& name) {
    const std::scoped_lock lock(mutex);
    std::erase_if(accounts, [](const auto& entry) { return entry.second.use_count() == 1; });
    std::shared_ptr<Account>& account = accounts[name];
    if (!account) account = std::make_shared<Account>();
    return account;
  }

  Library library;
  Handle tokenizer;
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Account>> accounts;
};

// Throws kArgument if the matcher has an error. llguidance's message states the cause and then
// dumps the parser's state and the whole grammar, so only the cause is kept.
void check(const Library& library, void* matcher) {
  constexpr std::size_t kLongest = 500;
  const char* error = library.get_error(matcher);
  if (!error) return;
  const std::string_view message = error;
  const std::size_t end = std::min({message.find("\n<state>"), message.find("\n   "), kLongest});
  fail(ErrorCode::kArgument, message.substr(0, end));
}

// This struct holds a compiled grammar, which is charged to its namespace's account while it
// exists. `blank` is its matcher before any token, and each run works on a copy of that matcher.
struct Compiled {
  Compiled(std::shared_ptr<GrammarCompiler> by, const std::string& cache_namespace,
           std::int64_t size)
      : compiler(std::move(by)),
        account(compiler->account_of(cache_namespace)),
        bytes(size),
        blank(nullptr, compiler->library.free_matcher) {
    account->compiled += bytes;
  }
  Compiled(const Compiled&) = delete;
  Compiled& operator=(const Compiled&) = delete;
  ~Compiled() { account->compiled -= bytes; }

  std::shared_ptr<GrammarCompiler> compiler;
  std::shared_ptr<Account> account;
  std::int64_t bytes;
  Handle blank;
  mutable std::mutex cloning;
};

double thread_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

// A Grammar's state is the list of tokens that it has accepted, and its matcher is only a cache of
// that state. So when a namespace's matchers take too much memory, a Grammar can drop its matcher,
// and rebuild it from the tokens when it is next needed.
class Grammar final : public Constraint {
 public:
  explicit Grammar(std::shared_ptr<const Compiled> compiled)
      : compiled_(std::move(compiled)), matcher_(nullptr, library().free_matcher) {}
  Grammar(const Grammar&) = delete;
  Grammar& operator=(const Grammar&) = delete;
  ~Grammar() override { drop_matcher(); }

  std::unique_ptr<Constraint> clone() const override {
    auto copy = std::make_unique<Grammar>(compiled_);
    copy->tokens_ = tokens_;
    copy->has_made_mask_ = has_made_mask_;
    return copy;
  }

  void allowed(std::span<std::uint32_t> mask) override {
    void* current = matcher();
    const double start = thread_seconds();
    if (library().compute_mask(current, mask.data(), mask.size_bytes()) != 0) {
      check(library(), current);
      fail(ErrorCode::kArgument, "llguidance gave no mask");
    }
    charge(static_cast<std::int64_t>(kMatcherBytesInSecond * (thread_seconds() - start)));
    // The first mask is made on behalf of runs that have not started yet. Those runs continue with
    // clones of this Grammar, so its own matcher is not worth keeping.
    const bool is_first = !std::exchange(has_made_mask_, true);
    if (is_first || compiled_->account->matchers > kMostMatcherBytes) drop_matcher();
  }

  void accept(Token token) override {
    consume(matcher(), token);
    tokens_.push_back(token);
  }

 private:
  const Library& library() const { return compiled_->compiler->library; }

  void* matcher() {
    if (matcher_) return matcher_.get();
    {
      const std::scoped_lock lock(compiled_->cloning);
      matcher_.reset(library().clone_matcher(compiled_->blank.get()));
    }
    charge(compiled_->bytes);
    for (const Token token : tokens_) consume(matcher_.get(), token);
    return matcher_.get();
  }

  void consume(void* matcher, Token token) const {
    if (library().consume(matcher, token) != 0) check(library(), matcher);
  }

  void charge(std::int64_t bytes) {
    bytes_ += bytes;
    compiled_->account->matchers += bytes;
  }

  void drop_matcher() {
    matcher_.reset();
    charge(-bytes_);
  }

  std::shared_ptr<const Compiled> compiled_;
  std::vector<Token> tokens_;
  Handle matcher_;
  std::int64_t bytes_ = 0;
  bool has_made_mask_ = false;
};

// llguidance recurses along chains of references in a grammar, with no limit but the stack. So a
// grammar is compiled on a thread whose stack grows with the length of the grammar's source.
constexpr std::size_t kLeastStack = std::size_t{8} << 20;
constexpr std::size_t kStackForEachByte = 2048;

// Runs `work` on a new thread with a stack of `bytes`, and waits for it. Only the part of the stack
// that is used takes memory. `work` must not throw.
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

// Compiles a grammar in Lark syntax. The Python package has already compiled it once as a trial,
// and `bytes` is the memory that it took then.
std::shared_ptr<Constraint> compile(const std::shared_ptr<GrammarCompiler>& compiler,
                                    const std::string& lark, const std::string& cache_namespace,
                                    std::int64_t bytes) {
  const auto compiled = std::make_shared<Compiled>(compiler, cache_namespace, bytes);
  if (compiled->account->compiled > kMostCompiledBytes) {
    fail(ErrorCode::kBusy, "the schemas and grammars that one namespace has in use take at most ",
         format_bytes(kMostCompiledBytes), ". Try again when some of its runs have finished.");
  }
  MatcherSettings settings{};
  compiler->library.set_defaults(&settings, compiler->tokenizer.get());
  settings.buffer_log_level = settings.stderr_log_level = 0;
  void* matcher = nullptr;
  run_with_stack(kLeastStack + kStackForEachByte * lark.size(),
                 [&] { matcher = compiler->library.new_matcher(&settings, "lark", lark.c_str()); });
  compiled->blank.reset(matcher);
  check(compiler->library, matcher);
  return std::make_shared<Grammar>(compiled);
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
