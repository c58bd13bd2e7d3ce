// Saved trees that no engine wrote. Their checksums fit, so only the parser stands in their way.
#include <fstream>

#include "base/file.h"
#include "sealed.h"
#include "thinker.h"

namespace reasoning_core::test {
namespace {

// It has a node of each kind: given, cut short, landed, stopped and pruned.
std::string sound_file(Thinker& thinker, const std::filesystem::path& path) {
  RunOptions options = thinking({.budget = 3}, 2);
  options.stop = {"K"};
  const Node root = thinker.root();
  const Node first = start(thinker.engine, root, options).node();
  options.max_tokens = 8;
  start(thinker.engine, first, options).node().append(ids_of("x")).node();
  root.at(1).prune();
  root.save_tree(path);
  return File(path).read_all(1 << 20);
}

void write_sealed(const std::filesystem::path& path, std::string bytes) {
  bytes.resize(bytes.size() - sizeof(std::uint64_t));
  std::ofstream(path, std::ios::binary) << sealed(bytes);
}

void use_every_node(Engine& engine, const Node& root) {
  for (const Node& node : root.tree_nodes()) {
    CHECK(node.path_text().ends_with(node.output().raw_text));
    if (node.pruned()) continue;
    const Node again = node.at(count_of(node.output().tokens));
    CHECK(start(engine, again, thinking({}, 2)).node().output().finish_reason);
  }
}

TEST_CASE("a saved tree with any field changed is refused, or else can be used") {
  Thinker thinker({"abcdef"});
  const TemporaryFolder folder;
  const auto path = folder.path / "tree";
  const std::string sound = sound_file(thinker, path);
  int refused = 0, used = 0;
  for (std::size_t at = 0; at + sizeof(std::uint64_t) < sound.size(); ++at) {
    // Each is a flag, a choice or a count, and the last is the parent of a root.
    for (const std::string& field : {std::string(1, 0), {1}, {2}, std::string(4, '\xff')}) {
      CAPTURE(at);
      write_sealed(path, std::string(sound).replace(at, field.size(), field));
      std::optional<Node> root;
      try {
        root = thinker.engine.load_tree(path).root;
      } catch (const Error& error) {
        CHECK(error.code() == ErrorCode::kStorage);
        ++refused;
        continue;
      }
      root->set_tree_quota(std::nullopt);
      use_every_node(thinker.engine, *root);
      ++used;
    }
  }
  CHECK(std::min(refused, used) > 100);
  CHECK(thinker.engine.stats().pages_live == 0);
  thinker.check_integrity();
}

}  // namespace
}  // namespace reasoning_core::test
