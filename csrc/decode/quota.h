#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace reasoning_core {

// The tokens that a tree or a namespace may still generate.
struct Quota {
  bool is_spent() const { return left && *left <= 0; }
  void set(std::optional<std::int64_t> tokens);

  std::optional<std::int64_t> left;  // Unset: any number.
  std::int64_t promised = 0;         // The most that its runs may still take.
  int drawing = 0;                   // Those of its runs that have had a token.
};

// Only namespaces that have a limit or an open tree take memory.
class NamespaceQuotas {
 public:
  std::shared_ptr<Quota> of(const std::string& name);
  void forget_if_unused(const std::string& name);
  void set(const std::string& name, std::optional<std::int64_t> tokens);
  std::optional<std::int64_t> left(const std::string& name) const;
  // Throws kQuota if it is spent.
  void check(const std::string& name) const;

 private:
  std::map<std::string, std::shared_ptr<Quota>> quotas_;
};

// One run's account with its tree's quota and its namespace's, which outlive close().
class Allowance {
 public:
  // `share` is its part of what the tree has left.
  void open(Quota& tree, Quota& space, int most_tokens, std::optional<std::int64_t> share);
  // Harmless if it is not open.
  void close();
  void charge();

  bool is_spent() const;
  // The tokens that it can count on, if the quotas may leave it fewer than `wanted`.
  std::optional<std::int64_t> room(int wanted) const;
  std::int64_t taken() const { return taken_; }

 private:
  std::array<Quota*, 2> quotas_{};
  std::optional<std::int64_t> share_;
  std::int64_t promised_ = 0;
  std::int64_t taken_ = 0;
};

}  // namespace reasoning_core
