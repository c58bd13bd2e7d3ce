#include "decode/saved_tree.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <string_view>

#include "base/digest.h"
#include "base/fail.h"
#include "base/file.h"
#include "base/numeric.h"
#include "decode/checks.h"
#include "decode/run_rules.h"

namespace reasoning_core {
namespace {

constexpr std::string_view kMagic{"rctree\n\0", 8};
constexpr std::uint32_t kFormat = 4;
constexpr std::uint64_t kLargestId = std::uint64_t{1} << 53;
constexpr std::size_t kLargestFile = std::size_t{4} << 30;

struct Writer {
  template <class Value>
  void put(const Value& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  template <class Enum>
  void put_choice(std::optional<Enum> value) {
    put(static_cast<std::int8_t>(value ? static_cast<int>(*value) : -1));
  }
  template <class Items>
  void put_list(const Items& items) {
    put(static_cast<std::uint32_t>(items.size()));
    for (const auto& item : items) {
      if constexpr (std::is_trivially_copyable_v<typename Items::value_type>) {
        put(item);
      } else {
        put_list(item);
      }
    }
  }

  std::string bytes{kMagic};
};

// A Reader consumes a file's bytes from the front. read_saved_tree() puts "cannot load <path>: "
// before the messages of its errors.
struct Reader {
  static void require(bool holds) {
    if (!holds) fail(ErrorCode::kStorage, "it is damaged");
  }
  template <class Value>
  Value get() {
    Value value{};
    require(bytes.size() >= sizeof value);
    std::memcpy(&value, bytes.data(), sizeof value);
    bytes.remove_prefix(sizeof value);
    return value;
  }
  bool get_flag() { return get<std::uint8_t>() != 0; }
  int get_count(int most) {
    const int count = get<int>();
    require(count >= 0 && count <= most);
    return count;
  }
  template <class Enum>
  std::optional<Enum> get_choice(Enum last) {
    const int value = get<std::uint8_t>();
    if (value == UINT8_MAX) return std::nullopt;
    require(value <= static_cast<int>(last));
    return static_cast<Enum>(value);
  }
  // The list grows item by item, so a false count cannot take much more memory than the file's
  // size.
  template <class Items>
  Items get_list() {
    using Item = typename Items::value_type;
    Items items;
    for (auto left = get<std::uint32_t>(); left > 0; --left) {
      if constexpr (std::is_trivially_copyable_v<Item>) {
        items.push_back(get<Item>());
      } else {
        items.push_back(get_list<Item>());
      }
    }
    return items;
  }

  std::string_view bytes;
  std::uint32_t format = 0;
};

void put_stops(Writer& out, const RunOptions* options) {
  out.put(options != nullptr);
  if (!options) return;
  out.put_list(options->stop);
  out.put(options->stop_scope == StopScope::kAll);
  out.put(options->min_tokens);
  out.put_list(options->stop_token_ids);
  const PathStep step = options->step.value_or(PathStep{});
  out.put_list(step.end);
  out.put(step.min_tokens);
}

void put_governing(Writer& out, const Trace& trace) {
  out.put_list(trace.entropies);
  out.put_list(trace.confidences);
  out.put_choice(trace.governor);
  out.put(trace.switched_to_thinking.has_value());
  if (trace.switched_to_thinking) {
    const Markers& markers = *trace.text.markers();
    out.put_list(markers.open);
    out.put_list(markers.close);
    out.put_list(markers.closer);
    out.put(*trace.switched_to_thinking);
  }
  out.put(static_cast<std::uint32_t>(trace.interventions.size()));
  for (const Intervention& one : trace.interventions) {
    out.put(one.at);
    out.put(one.kind);
    out.put_choice(std::optional(one.cause.end));
    out.put_choice(one.cause.governor);
    out.put_list(one.tokens);
    out.put(one.answer);
    out.put(one.probe_tokens);
    out.put(one.wrap_up_tokens);
    out.put(one.earlier_tokens);
  }
}

void put_trace(Writer& out, const Trace& trace) {
  out.put_list(trace.tokens);
  out.put(trace.usage.cached_tokens);
  out.put(trace.seed.has_value());
  if (!trace.seed) {
    out.put(trace.history);
    return;
  }
  out.put(*trace.seed);
  out.put_list(trace.logprobs);
  out.put_list(trace.top_logprobs);
  out.put_choice(trace.finish_reason);
  out.put(trace.follows_stop);
  put_stops(out, trace.stop_options.get());
  put_governing(out, trace);
  out.put_list(trace.weight_versions);
  out.put(trace.routed_experts.layers);
  out.put(trace.routed_experts.choices);
  out.put_list(trace.routed_experts.ids);
}

std::shared_ptr<const RunRules> get_rules(Reader& in, const Vocabulary& vocabulary) {
  if (!in.get_flag()) return nullptr;
  RunOptions options;
  options.stop = in.get_list<std::vector<std::string>>();
  options.stop_scope = in.get_flag() ? StopScope::kAll : StopScope::kAnswer;
  options.min_tokens = in.get<int>();
  options.stop_token_ids = in.get_list<std::vector<Token>>();
  if (in.format >= 3)
    options.step = {.end = in.get_list<std::string>(), .min_tokens = in.get<int>()};
  return std::make_shared<const RunRules>(std::move(options), vocabulary);
}

Intervention get_intervention(Reader& in, const Vocabulary& vocabulary) {
  using Kind = Intervention::Kind;
  Intervention one;
  one.at = in.get<int>();
  one.kind = in.get_choice(Kind::kConstraint).value_or(Kind::kProbe);
  one.cause.end = in.get_choice(ThinkingEnd::kLoad).value_or(ThinkingEnd::kNatural);
  one.cause.governor = in.get_choice(GovernorKind::kLoad);
  one.tokens = in.get_list<std::vector<Token>>();
  one.answer = in.get<std::uint64_t>();
  one.probe_tokens = in.get<int>();
  if (in.format >= 3) {
    one.wrap_up_tokens = in.get_count(count_of(one.tokens));
    one.earlier_tokens = in.get_count(std::numeric_limits<int>::max() / 2);
  }
  check_tokens(one.tokens, vocabulary, "it");
  Reader::require(one.tokens.empty() == (one.kind >= Kind::kProbe) && one.probe_tokens >= 0 &&
                  one.probe_tokens <= kMaxFedTokens);
  return one;
}

// Reads a node's signals, governor and markers into `trace`, which must have no tokens yet. Returns
// the interventions, for the caller to replay.
std::vector<Intervention> get_governing(Reader& in, Trace& trace, const Vocabulary& vocabulary) {
  if (in.format == 1) return {};
  trace.entropies = in.get_list<std::vector<float>>();
  trace.confidences = in.get_list<std::vector<float>>();
  trace.governor = in.get_choice(GovernorKind::kLoad);
  if (in.get_flag()) {
    auto open = in.get_list<std::string>();
    auto close = in.get_list<std::string>();
    Markers markers =
        vocabulary.markers_of(std::move(open), std::move(close), in.get_list<std::vector<Token>>());
    check_markers(markers);
    check_tokens(markers.closer, vocabulary, "it");
    trace.switch_markers(std::make_shared<Markers>(std::move(markers)), in.get_flag());
  }
  std::vector<Intervention> interventions;
  for (auto left = in.get<std::uint32_t>(); left > 0; --left)
    interventions.push_back(get_intervention(in, vocabulary));
  return interventions;
}

// Reads what a trainer needs of a node's tokens. Before format 4, weights could not be updated.
void get_training(Reader& in, Trace& trace, std::size_t tokens) {
  trace.weight_versions = in.format >= 4 ? in.get_list<std::vector<int>>() : std::vector(tokens, 0);
  Reader::require(trace.weight_versions.size() == tokens);
  if (in.format < 4) return;
  RoutedExperts& routed = trace.routed_experts;
  routed.layers = in.get_count(INT16_MAX);
  routed.choices = in.get_count(INT16_MAX);
  routed.ids = in.get_list<std::vector<std::int16_t>>();
  Reader::require(routed.ids.size() == tokens * routed.layers * routed.choices);
}

// Rebuilds a sampled node's trace by passing its tokens through the same code as when they were
// sampled.
Trace get_sampled(Reader& in, const Trace& parent, std::span<const Token> tokens,
                  const Vocabulary& vocabulary) {
  Trace trace = parent.fork();
  trace.seed = in.get<std::uint64_t>();
  const auto logprobs = in.get_list<std::vector<float>>();
  trace.top_logprobs = in.get_list<decltype(trace.top_logprobs)>();
  trace.finish_reason = in.get_choice(FinishReason::kCapacity);
  trace.follows_stop = in.get_flag();
  const auto rules = get_rules(in, vocabulary);
  const auto interventions = get_governing(in, trace, vocabulary);
  get_training(in, trace, tokens.size());
  const auto governor = trace.governor;
  const auto is_whole_or_empty = [&](const auto& list) {
    return list.empty() || list.size() == tokens.size();
  };
  Reader::require(logprobs.size() == tokens.size() && is_whole_or_empty(trace.top_logprobs) &&
                  is_whole_or_empty(trace.entropies) &&
                  trace.confidences.size() == trace.entropies.size());
  if (rules) {
    trace.stop_options = rules->stop_options();
    trace.text.watch_for(rules->stops(), rules->options().stop_scope);
  }
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    trace.replay(interventions);
    if (rules) {
      rules->accept(tokens[i], logprobs[i], trace);
    } else {
      trace.add_sampled(tokens[i], logprobs[i], vocabulary);
    }
  }
  trace.replay(interventions);
  trace.governor = governor;
  if (trace.follows_stop) trace.text.forget_for_stops();
  trace.text.finish(
      rules && trace.finish_reason ? rules->active_stops(trace) : TextDecoder::Stops{}, true);
  return trace;
}

SavedTree::Node get_node(Reader& in, const std::vector<SavedTree::Node>& earlier,
                         const Vocabulary& vocabulary) {
  static const Trace kOrigin;
  const std::uint64_t previous = earlier.empty() ? 0 : earlier.back().id;
  const auto id = in.format >= 3 ? in.get<std::uint64_t>() : previous + 1;
  Reader::require(id > previous);
  const int parent = in.get<int>();
  const bool pruned = in.get_flag();
  const auto tokens = in.get_list<std::vector<Token>>();
  const int cached_tokens = in.get<int>();
  const bool sampled = in.get_flag();
  const bool is_prompt = parent == -1 && !sampled && !tokens.empty();
  Reader::require(is_prompt || (parent >= 0 && parent < count_of(earlier)));
  check_tokens(tokens, vocabulary, "it");
  const Trace& above = parent < 0 ? kOrigin : *earlier[parent].trace;
  const int history = !sampled && in.format >= 3 ? in.get_count(count_of(tokens)) : 0;
  auto trace = std::make_shared<Trace>(sampled ? get_sampled(in, above, tokens, vocabulary)
                                               : above.followed_by(tokens, vocabulary, history));
  trace->usage.cached_tokens = cached_tokens;
  return {id, parent, pruned, std::move(trace)};
}

SavedTree parse(std::string_view bytes, const Vocabulary& vocabulary) {
  Reader in{bytes.substr(kMagic.size())};
  in.format = in.get<std::uint32_t>();
  if (in.format < 1 || in.format > kFormat) {
    fail(ErrorCode::kStorage, "it has format ", in.format, ", and this release reads up to format ",
         kFormat, ". Upgrade reasoning_core.");
  }
  const std::string_view body = bytes.substr(0, bytes.size() - sizeof(std::uint64_t));
  Reader::require(Reader{bytes.substr(body.size())}.get<std::uint64_t>() ==
                  checksum(std::as_bytes(std::span(body))));
  if (in.get<Digest>() != vocabulary.digest()) {
    fail(ErrorCode::kStorage, "it was saved with another vocabulary than this model's");
  }
  SavedTree tree;
  tree.priority = in.get<int>();
  tree.cache_namespace = in.get_list<std::string>();
  tree.note = in.get_list<std::string>();
  if (const auto quota = in.format == 1 ? -1 : in.get<std::int64_t>(); quota >= 0)
    tree.quota = quota;
  if (in.format >= 3) tree.last_id = in.get<std::uint64_t>();
  for (auto left = in.get<std::uint32_t>(); left > 0; --left)
    tree.nodes.push_back(get_node(in, tree.nodes, vocabulary));
  Reader::require(!tree.nodes.empty() && in.bytes.size() == sizeof(std::uint64_t));
  tree.last_id = std::max(tree.last_id, tree.nodes.back().id);
  Reader::require(tree.last_id <= kLargestId);
  return tree;
}

}  // namespace

void write_saved_tree(const std::filesystem::path& path, const SavedTree& tree,
                      const Vocabulary& vocabulary) {
  Writer out;
  out.put(kFormat);
  out.put(vocabulary.digest());
  out.put(tree.priority);
  out.put_list(tree.cache_namespace);
  out.put_list(tree.note);
  out.put(tree.quota.value_or(-1));
  out.put(tree.last_id);
  out.put(static_cast<std::uint32_t>(tree.nodes.size()));
  for (const SavedTree::Node& node : tree.nodes) {
    out.put(node.id);
    out.put(node.parent);
    out.put(node.pruned);
    put_trace(out, *node.trace);
  }
  out.put(checksum(std::as_bytes(std::span(out.bytes))));
  if (out.bytes.size() > kLargestFile)
    fail(ErrorCode::kCapacity, "a saved tree has at most 4 GiB, and this one has more");
  replace_file(path, out.bytes);
}

SavedTree read_saved_tree(const std::filesystem::path& path, const Vocabulary& vocabulary) {
  try {
    const File file(path);
    std::string start(std::min<std::size_t>(file.size(), kMagic.size()), '\0');
    file.read(0, start.size(), start.data());
    if (start != kMagic) fail(ErrorCode::kStorage, "it is not a saved tree");
    return parse(file.read_all(kLargestFile), vocabulary);
  } catch (const Error& error) {
    fail(ErrorCode::kStorage, "cannot load ", path.string(), ": ", error.what());
  }
}

}  // namespace reasoning_core
