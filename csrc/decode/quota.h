#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

namespace reasoning_core {

// A Quota limits how many more tokens a tree or a namespace may generate. Runs draw on it through
// their QuotaAccount. The engine's mutex guards all the types in this header.
struct Quota {
  bool is_spent() const { return left && *left <= 0; }
  void set(std::optional<std::int64_t> tokens);

  // This many tokens may still be generated. If this is unset, there is no limit.
  std::optional<std::int64_t> left;
  // This is the most that the unfinished runs under this quota may still generate in total.
  std::int64_t promised = 0;
  // This counts the unfinished runs under this quota that have generated at least one token.
  int drawing = 0;
};

// NamespaceQuotas maps each namespace to its Quota, ignoring the namespace's salt. Only namespaces
// that have a limit or an open tree take memory.
class NamespaceQuotas {
 public:
  // Returns the namespace's quota, and creates an unlimited one if it has none. An open tree keeps
  // the pointer.
  std::shared_ptr<Quota> of(const std::string& name);
  // Removes the namespace's entry if it has no limit and no tree refers to it.
  void forget_if_unused(const std::string& name);
  void set(const std::string& name, std::optional<std::int64_t> tokens);
  std::optional<std::int64_t> left(const std::string& name) const;
  // Throws kQuota if the namespace's quota is spent.
  void check(const std::string& name) const;

 private:
  std::map<std::string, std::shared_ptr<Quota>> quotas_;
};

// A QuotaAccount charges one run's tokens to its tree's quota and to its namespace's. Both quotas
// must stay alive until close() has been called.
class QuotaAccount {
 public:
  // Registers a run that may generate up to `most_tokens` with the quotas of its tree and its
  // namespace. `share` is the run's part of what the tree has left, and is unset if the tree has no
  // limit.
  void open(Quota& tree, Quota& space, int most_tokens, std::optional<std::int64_t> share);
  // Removes the run from both quotas' counts. It does nothing if the account is not open.
  void close();
  // Charges one generated token to both quotas.
  void charge();

  // Returns whether the run has used up its share, or either quota is spent.
  bool is_spent() const;
  // Returns the number of further tokens that the run can count on, if the quotas may leave it
  // fewer than `wanted`. Otherwise it returns nothing.
  std::optional<std::int64_t> room(int wanted) const;
  // Returns the number of tokens that have been charged.
  std::int64_t taken() const { return taken_; }

 private:
  std::array<Quota*, 2> quotas_{};
  std::optional<std::int64_t> share_;
  // This is the run's part of Quota::promised.
  std::int64_t promised_ = 0;
  std::int64_t taken_ = 0;
};

}  // namespace reasoning_core
