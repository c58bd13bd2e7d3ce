#include "decode/saved_tree.h"

#include <cstring>
#include <limits>
#include <string_view>

#include "base/digest.h"
#include "base/fail.h"
#include "base/file.h"
#include "base/numeric.h"
#include "decode/run_rules.h"

namespace reasoning_core {
namespace {

constexpr std::string_view kMagic{"rctree\n\0", 8};
constexpr std::uint32_t kFormat = 1;
constexpr std::size_t kLargestFile = std::size_t{4} << 30;

Digest digest_of(const Vocabulary& vocabulary) {
  Sha256 hash;
  for (Token token = 0; token < count_of(vocabulary.pieces); ++token) {
    if (vocabulary.contains(token)) hash.add(token).add_list(vocabulary.bytes(token, false));
  }
  return hash.finish();
}

struct Writer {
  template <class Value>
  void put(const Value& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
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

// Its errors continue "cannot load the file: ".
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
  // It grows item by item, so a false count cannot take much more memory than the file has.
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
};

void put_trace(Writer& out, const Trace& trace) {
  out.put_list(trace.tokens);
  out.put(trace.usage.cached_tokens);
  out.put(trace.seed.has_value());
  if (!trace.seed) return;
  out.put(*trace.seed);
  out.put_list(trace.logprobs);
  out.put_list(trace.top_logprobs);
  out.put(
      static_cast<std::int8_t>(trace.finish_reason ? static_cast<int>(*trace.finish_reason) : -1));
  out.put(trace.follows_stop);
  out.put(trace.stopped_by != nullptr);
  if (!trace.stopped_by) return;
  out.put_list(trace.stopped_by->stop);
  out.put(trace.stopped_by->stop_scope == StopScope::kAll);
  out.put(trace.stopped_by->min_tokens);
  out.put_list(trace.stopped_by->stop_token_ids);
}

std::shared_ptr<const RunRules> get_rules(Reader& in, const Vocabulary& vocabulary) {
  if (!in.get_flag()) return nullptr;
  RunOptions options;
  options.stop = in.get_list<std::vector<std::string>>();
  options.stop_scope = in.get_flag() ? StopScope::kAll : StopScope::kAnswer;
  options.min_tokens = in.get<int>();
  options.stop_token_ids = in.get_list<std::vector<Token>>();
  return std::make_shared<const RunRules>(std::move(options), vocabulary);
}

// Takes the tokens through the same steps as when they were drawn.
Trace get_sampled(Reader& in, const Trace& parent, std::span<const Token> tokens,
                  const Vocabulary& vocabulary) {
  Trace trace = parent.fork();
  trace.seed = in.get<std::uint64_t>();
  const auto logprobs = in.get_list<std::vector<float>>();
  trace.top_logprobs = in.get_list<decltype(trace.top_logprobs)>();
  const int reason = in.get<std::int8_t>();  // NOLINT(bugprone-signed-char-misuse): it may be -1.
  Reader::require(logprobs.size() == tokens.size() &&
                  reason <= static_cast<int>(FinishReason::kCapacity) &&
                  (trace.top_logprobs.empty() || trace.top_logprobs.size() == tokens.size()));
  if (reason >= 0) trace.finish_reason = static_cast<FinishReason>(reason);
  trace.follows_stop = in.get_flag();
  const auto rules = get_rules(in, vocabulary);
  if (rules) {
    trace.stopped_by = {rules, &rules->options()};
    trace.text.watch_for(rules->options().stop, rules->options().stop_scope);
  }
  for (std::size_t i = 0; i < tokens.size(); ++i) {
    if (rules) {
      rules->accept(tokens[i], logprobs[i], trace);
    } else {
      trace.add_sampled(tokens[i], logprobs[i], vocabulary);
    }
  }
  if (trace.follows_stop) trace.text.forget_for_stops();
  trace.text.finish(rules && trace.finish_reason && rules->may_stop(trace), true);
  return trace;
}

SavedTree::Node get_node(Reader& in, const std::vector<SavedTree::Node>& earlier,
                         const Vocabulary& vocabulary) {
  static const Trace kOrigin;
  const int parent = in.get<int>();
  const bool pruned = in.get_flag();
  const auto tokens = in.get_list<std::vector<Token>>();
  const int cached_tokens = in.get<int>();
  Reader::require(parent < count_of(earlier) && (parent >= 0 || (parent == -1 && !tokens.empty())));
  check_tokens(tokens, vocabulary, "it");
  const Trace& above = parent < 0 ? kOrigin : *earlier[parent].trace;
  auto trace = std::make_shared<Trace>(in.get_flag() ? get_sampled(in, above, tokens, vocabulary)
                                                     : above.followed_by(tokens, vocabulary));
  trace->usage.cached_tokens = cached_tokens;
  return {parent, pruned, std::move(trace)};
}

SavedTree parse(std::string_view bytes, const Vocabulary& vocabulary) {
  Reader in{bytes.substr(kMagic.size())};
  if (const auto format = in.get<std::uint32_t>(); format != kFormat) {
    fail(ErrorCode::kStorage, "it has format ", format, ", and this release reads format ", kFormat,
         ". Upgrade reasoning_core.");
  }
  const std::string_view body = bytes.substr(0, bytes.size() - sizeof(std::uint64_t));
  Reader::require(Reader{bytes.substr(body.size())}.get<std::uint64_t>() ==
                  checksum(std::as_bytes(std::span(body))));
  if (in.get<Digest>() != digest_of(vocabulary)) {
    fail(ErrorCode::kStorage, "it was saved with another vocabulary than this model's");
  }
  SavedTree tree;
  tree.priority = in.get<int>();
  tree.cache_namespace = in.get_list<std::string>();
  tree.note = in.get_list<std::string>();
  for (auto left = in.get<std::uint32_t>(); left > 0; --left)
    tree.nodes.push_back(get_node(in, tree.nodes, vocabulary));
  Reader::require(!tree.nodes.empty() && in.bytes.size() == sizeof(std::uint64_t));
  return tree;
}

}  // namespace

void write_saved_tree(const std::filesystem::path& path, const SavedTree& tree,
                      const Vocabulary& vocabulary) {
  Writer out;
  out.put(kFormat);
  out.put(digest_of(vocabulary));
  out.put(tree.priority);
  out.put_list(tree.cache_namespace);
  out.put_list(tree.note);
  out.put(static_cast<std::uint32_t>(tree.nodes.size()));
  for (const SavedTree::Node& node : tree.nodes) {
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
