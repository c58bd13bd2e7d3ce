#include "decode/quota.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/tenant_name.h"

namespace reasoning_core {
namespace {

void check_quota(std::optional<std::int64_t> tokens) {
  if (tokens && *tokens < 0)
    fail(ErrorCode::kArgument, "a quota must be at least 0, got ", *tokens);
}

}  // namespace

void Quota::set(std::optional<std::int64_t> tokens) {
  check_quota(tokens);
  left = tokens;
}

std::shared_ptr<Quota> NamespaceQuotas::of(const std::string& name) {
  std::shared_ptr<Quota>& quota = quotas_[tenant_name(name)];
  if (!quota) quota = std::make_shared<Quota>();
  return quota;
}

void NamespaceQuotas::forget_if_unused(const std::string& name) {
  const auto found = quotas_.find(tenant_name(name));
  if (found != quotas_.end() && !found->second->left && found->second.use_count() == 1)
    quotas_.erase(found);
}

void NamespaceQuotas::set(const std::string& name, std::optional<std::int64_t> tokens) {
  // This comes first, so that a quota that is refused leaves no entry behind.
  check_quota(tokens);
  of(name)->set(tokens);
  forget_if_unused(name);
}

std::optional<std::int64_t> NamespaceQuotas::left(const std::string& name) const {
  const auto found = quotas_.find(tenant_name(name));
  return found == quotas_.end() ? std::nullopt : found->second->left;
}

void NamespaceQuotas::check(const std::string& name) const {
  if (left(name) == 0)
    fail(ErrorCode::kQuota, "the namespace \"", tenant_name(name),
         "\" has used up its quota of tokens");
}

void QuotaAccount::open(Quota& tree, Quota& space, int most_tokens,
                        std::optional<std::int64_t> share) {
  quotas_ = {&tree, &space};
  share_ = share;
  promised_ = std::min<std::int64_t>(most_tokens, share.value_or(most_tokens));
  for (Quota* quota : quotas_) quota->promised += promised_;
}

void QuotaAccount::close() {
  for (Quota* quota : std::exchange(quotas_, {})) {
    if (!quota) return;
    quota->promised -= promised_;
    if (taken_ > 0) --quota->drawing;
  }
}

void QuotaAccount::charge() {
  // A probe's tokens are charged too, so a run can take more tokens than it was promised.
  const int promised = promised_ > 0 ? 1 : 0;
  for (Quota* quota : quotas_) {
    if (quota->left) --*quota->left;
    quota->promised -= promised;
    if (taken_ == 0) ++quota->drawing;
  }
  promised_ -= promised;
  ++taken_;
}

bool QuotaAccount::is_spent() const {
  return (share_ && taken_ >= *share_) || std::ranges::any_of(quotas_, &Quota::is_spent);
}

// A quota that has enough left for all that it has promised is ignored here. The runs of one call
// are then limited only by their equal shares, so their output does not depend on how their tokens
// fall into steps.
std::optional<std::int64_t> QuotaAccount::room(int wanted) const {
  std::int64_t room = share_ ? *share_ - taken_ : wanted;
  for (const Quota* quota : quotas_) {
    if (quota->left && *quota->left < quota->promised)
      room = std::min(room, *quota->left / (quota->drawing + (taken_ == 0 ? 1 : 0)));
  }
  return room < wanted ? std::optional(room) : std::nullopt;
}

}  // namespace reasoning_core
