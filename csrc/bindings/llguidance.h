// The part of llguidance's C API that grammars use. The extension module of llguidance's Python
// package exports it, and we look it up at run time. So no Python code runs for each token, and
// llguidance is not needed to build the engine.
//
// A "matcher" is llguidance's parser for one grammar, together with its state after some tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "model/vocabulary.h"

namespace reasoning_core::llguidance {

struct TokenizerSettings;
struct MatcherSettings;

// A Library holds the functions of llguidance's C API.
struct Library {
  // Python must already have loaded the shared library at `path`. The library is never unloaded.
  explicit Library(const std::string& path);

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

Handle tokenizer_for(const Library& library, const Vocabulary& vocabulary);
// Compiles a grammar in Lark syntax, and returns its matcher before any token.
Handle matcher_for(const Library& library, const Handle& tokenizer, const std::string& lark);
// Throws kArgument if the matcher has an error.
void check(const Library& library, void* matcher);

}  // namespace reasoning_core::llguidance
