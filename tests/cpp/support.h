#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "backend/cpu/dispatch.h"
#include "base/numeric.h"
#include "engine/core.h"
#include "reasoning_core/engine.h"

namespace reasoning_core::cpu {
extern const Kernels kernels_wide;
}  // namespace reasoning_core::cpu

namespace reasoning_core::test {

using Tokens = std::vector<Token>;

struct TemporaryFolder {
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "reasoning-core-XXXXXX";
    REQUIRE(::mkdtemp(name.data()) != nullptr);
    path = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path); }

  std::filesystem::path path;
};

// How many seeds a property test runs: `usual`, times REASONING_CORE_TEST_SCALE.
inline int seed_count(int usual) {
  const char* scale = std::getenv("REASONING_CORE_TEST_SCALE");
  return usual * (scale ? std::stoi(scale) : 1);
}

inline int below(std::mt19937& random, int limit) { return static_cast<int>(random() % limit); }

inline Tokens random_tokens(std::mt19937& random, int count, int alphabet = 256) {
  Tokens tokens(count);
  for (Token& token : tokens) token = below(random, alphabet);
  return tokens;
}

inline Tokens some_tokens(int count, unsigned seed = 0) {
  std::mt19937 random(seed);
  return random_tokens(random, count);
}

// In a vocabulary of bytes.
inline Tokens ids_of(const std::string& text) {
  Tokens ids;
  for (const char byte : text) ids.push_back(static_cast<unsigned char>(byte));
  return ids;
}

inline Tokens joined(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline RunOptions for_tokens(int count, std::uint64_t seed = 7) {
  RunOptions options;
  options.max_tokens = count;
  options.seed = seed;
  return options;
}

// Ids below 256 are those bytes.
inline Vocabulary byte_vocabulary(int size = 256) {
  Vocabulary vocabulary;
  vocabulary.pieces.resize(size);
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary.pieces[byte] = {std::string(1, static_cast<char>(byte)), TokenKind::kText};
  }
  vocabulary.finish();
  return vocabulary;
}

inline std::vector<const cpu::Kernels*> all_kernels() {
  auto kernels = cpu::runnable_kernels();
  kernels.push_back(&cpu::kernels_wide);
  return kernels;
}

inline Run start(Engine& engine, const Node& node, const RunOptions& options,
                 std::uint64_t index = 0) {
  return engine.expand({&node, 1}, 1, options, index).front();
}

inline std::vector<Node> expand(Engine& engine, const Node& node, int count,
                                const RunOptions& options) {
  std::vector<Node> children;
  for (const Run& run : engine.expand({&node, 1}, count, options)) children.push_back(run.node());
  return children;
}

inline Run submit(Engine& engine, const Tokens& tokens, const RunOptions& options,
                  std::uint64_t index = 0, const std::string& cache_namespace = {}) {
  const Prompt prompt{tokens, index};
  return engine.generate({&prompt, 1}, options, cache_namespace).front();
}

inline Output generate(Engine& engine, const Tokens& tokens, const RunOptions& options,
                       std::uint64_t index = 0, const std::string& cache_namespace = {}) {
  return submit(engine, tokens, options, index, cache_namespace).node().output();
}

inline bool ended(const Run& run) { return run.wait({}); }

inline void check_same(const Output& ours, const Output& plain) {
  REQUIRE(ours.tokens == plain.tokens);
  REQUIRE(ours.logprobs == plain.logprobs);
  REQUIRE(ours.entropies == plain.entropies);
  REQUIRE(ours.forced_indices == plain.forced_indices);
  REQUIRE(ours.text_with_reasoning == plain.text_with_reasoning);
  REQUIRE(ours.text == plain.text);
  REQUIRE(ours.finish_reason == plain.finish_reason);
  REQUIRE(ours.thinking_end == plain.thinking_end);
  REQUIRE(ours.governor == plain.governor);
  REQUIRE(ours.usage.completion_tokens == plain.usage.completion_tokens);
}

// Waits for another thread to make `holds` true, and fails the test if that takes a minute.
template <class Condition>
void await_condition(const Condition& holds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!holds()) {
    REQUIRE_MESSAGE(std::chrono::steady_clock::now() < deadline, "the wait passed its deadline");
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

template <class Body>
std::optional<ErrorCode> error_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.code();
  }
  return std::nullopt;
}

// Returns the message of the Error that `body` throws, or an empty string if it throws nothing.
template <class Body>
std::string message_of(const Body& body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

}  // namespace reasoning_core::test
