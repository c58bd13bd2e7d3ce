#include "bindings/llguidance.h"

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <functional>

#include "base/fail.h"

namespace reasoning_core::llguidance {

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

namespace {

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

}  // namespace

Library::Library(const std::string& path) {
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

Handle matcher_for(const Library& library, const Handle& tokenizer, const std::string& lark) {
  MatcherSettings settings{};
  library.set_defaults(&settings, tokenizer.get());
  settings.buffer_log_level = settings.stderr_log_level = 0;
  Handle matcher(nullptr, library.free_matcher);
  run_with_stack(kLeastStack + kStackForEachByte * lark.size(),
                 [&] { matcher.reset(library.new_matcher(&settings, "lark", lark.c_str())); });
  check(library, matcher.get());
  return matcher;
}

// llguidance's message states the cause and then
// dumps the parser's state and the whole grammar, so only the cause is kept.
void check(const Library& library, void* matcher) {
  constexpr std::size_t kLongest = 500;
  const char* error = library.get_error(matcher);
  if (!error) return;
  const std::string_view message = error;
  const std::size_t end = std::min({message.find("\n<state>"), message.find("\n   "), kLongest});
  fail(ErrorCode::kArgument, message.substr(0, end));
}

}  // namespace reasoning_core::llguidance
