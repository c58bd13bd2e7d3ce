// This file implements constrained decoding with llguidance, and keeps each namespace's grammars
// within a limit on memory.
#include <atomic>
#include <ctime>
#include <map>
#include <mutex>
#include <utility>

#include "base/fail.h"
#include "base/memory.h"
#include "bindings/bindings.h"
#include "bindings/llguidance.h"
#include "engine/core.h"

namespace reasoning_core::python {
namespace {

using llguidance::check;
using llguidance::Handle;
using llguidance::Library;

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
  compiled->blank = llguidance::matcher_for(compiler->library, compiler->tokenizer, lark);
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
