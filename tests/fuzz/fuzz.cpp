// libFuzzer's entry, for the parser that FUZZ_TARGET names. Any input may give an Error, and none
// may crash, hang or take much memory. scripts/fuzz runs it.
#include <fuzzer/FuzzedDataProvider.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>

#include "backend/cpu/kv_pages.h"
#include "base/digest.h"
#include "decode/saved_tree.h"
#include "model/checkpoint.h"
#include "model/checkpoint_tensors.h"
#include "model/eagle.h"
#include "model/generation_config.h"
#include "reasoning_core/error.h"
#include "sealed.h"
#include "tiers/disk_index.h"
#include "tiers/disk_store.h"
#include "tiers/remote_link.h"

namespace reasoning_core {
namespace {

namespace fs = std::filesystem;
using Input = std::string_view;
using test::sealed;

void require(bool holds) {
  if (!holds) std::abort();
}

template <class Parse>
void allowing_errors(const Parse& parse) {
  try {
    parse();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this is what bad input should give.
  }
}

const fs::path& scratch() {
  static const fs::path folder = std::getenv("FUZZ_FOLDER");
  return folder;
}

fs::path written(const fs::path& name, Input bytes) {
  std::ofstream(scratch() / name, std::ios::binary) << bytes;
  return scratch() / name;
}

void fuzz_safetensors(Input input) {
  written("model.safetensors", input);
  for (const auto layout : {Quantisation::Layout::kCompressedTensors, Quantisation::Layout::kAwq,
                            Quantisation::Layout::kGptq}) {
    ModelSpec spec;
    spec.quantisation = {layout,
                         {{CodeType::kInt4, 1, 32, true},
                          {CodeType::kInt8},
                          {CodeType::kFp8, 4, 32},
                          {CodeType::kFp4, 1, 16},
                          {CodeType::kFp4, 1, 32}}};
    allowing_errors([&] {
      std::array<float, 8 * 64> weights{};
      open_tensors(scratch(), spec)
          ->get("m.weight", {8, 64})
          .read_rows_as_floats(0, 8, weights.data());
    });
  }
  const auto source = open_tensors(scratch(), {});
  allowing_errors([&] { source->integers("ids", 2); });
  const Tensor tensor = source->get("weight", {2, 3});
  std::array<float, 6> values{};
  tensor.read_rows_as_floats(0, 2, values.data());
}

void fuzz_config(Input input) {
  written("generation_config.json", input);
  allowing_errors([&] { read_sampling_defaults(scratch()); });
  const fs::path path = written("config.json", input);
  if (is_eagle_config(path)) {
    read_eagle_config(path);
    return;
  }
  const ModelSpec spec = read_model_spec(path);
  require(!spec.layers.empty() && spec.context_length > 0);
  for (const AttentionSpec* attention : spec.attentions()) {
    require(attention->group_size() > 0);
    require(!attention->rope ||
            2 * std::ssize(attention->rope->frequencies) <= attention->head_dim);
  }
  for (const LayerSpec& layer : spec.layers) {
    if (!layer.experts()) continue;
    const RoutingSpec& routing = layer.experts()->routing;
    require(routing.experts % routing.groups == 0 && routing.kept_groups <= routing.groups);
    require(routing.chosen <= routing.experts / routing.groups * routing.kept_groups);
  }
  require(cpu::page_layout(spec, KvFormat::kInt8).page_bytes() > 0);
}

// The input is an index of entries without their own checksums, and is also the pages' file.
void fuzz_disk_cache(Input input) {
  constexpr std::size_t kSealed = kEntryBytes - sizeof(std::uint64_t);
  const FilePair file_pair{kDiskFormat, kPageAlignment, scratch()};
  std::string entries;
  for (Input rest = input.substr(0, 40 * kSealed); rest.size() >= kSealed;
       rest.remove_prefix(kSealed))
    entries += sealed(rest.substr(0, kSealed));
  written(file_pair.file("index"), entries + std::string(input.substr(0, input.size() % 100)));
  written(file_pair.file("pages"), input);
  inspect_disk_cache(scratch(), true, [] {});
  const DiskStore store(scratch(), 32 * (kPageAlignment + kEntryBytes), kPageAlignment,
                        std::make_shared<FileSystem>(), [](const std::string&) {});
  DiskIndex index(store.capacity(), store.read_index());
  for (const DiskEntry& entry : index.entries()) {
    if (const int record = index.find(entry.key); record != kNoRecord) index.touch(record);
  }
  for (int held = 0; held < store.capacity(); ++held) require(index.reserve() != kNoRecord);
  require(index.size() == 0 && index.reserve() == kNoRecord);
}

// The input's own checksum is replaced, so the fixtures can be inputs as they are.
void fuzz_saved_tree(Input input) {
  static const Vocabulary vocabulary = read_vocabulary(std::getenv("FUZZ_MODEL"), 300);
  const fs::path path =
      written("tree", sealed(input.substr(0, std::max<std::size_t>(input.size(), 8) - 8)));
  const SavedTree tree = read_saved_tree(path, vocabulary);
  const Trace origin;
  for (const auto& [id, parent, pruned, trace] : tree.nodes) {
    const Trace& above = parent < 0 ? origin : *tree.nodes[parent].trace;
    trace->output();
    trace->prefix(above, static_cast<int>(trace->tokens.size() / 2), vocabulary).output();
    trace->followed_by(trace->tokens, vocabulary).output();
  }
}

// A store that answers every read with the input, and a backend that is only a page.
class Echo final : public RemoteStore, public Backend {
 public:
  void exists(std::span<RemoteItem> /*items*/) override {}
  void put(std::span<RemoteItem> /*items*/) override {}
  void remove(std::span<RemoteItem> /*items*/) override {}
  void get(std::span<RemoteItem> items) override {
    for (RemoteItem& item : items) {
      std::string body(input);
      body.resize(item.body.size());
      std::memcpy(item.body.data(), body.data(), body.size());
      const std::uint64_t sum = page_checksum({}, item.body) + (is_sound() ? 0 : 1);
      std::memcpy(item.trailer.data(), &sum, sizeof sum);
      item.done = true;
    }
  }

  BackendInfo info() const override {
    return {
        .device = "none", .arithmetic_id = "fuzz", .pool_pages = 1, .page_bytes = kPageAlignment};
  }
  void launch(const Step& /*step*/) override {}
  StepResult& wait() override { std::abort(); }
  std::byte* host_address(Slot /*slot*/) const override { return page_.data(); }

  bool is_sound() const { return input.size() % 2 == 0; }
  Input input;

 private:
  Mapping page_{kPageAlignment};
};

void fuzz_remote_page(Input input) {
  const auto echo = std::make_shared<Echo>();
  echo->input = input;
  RemoteLink link(echo, *echo, {}, [](const std::string& message) {
    require(std::ranges::all_of(message, [](char one) { return one >= ' ' && one <= '~'; }));
  });
  link.greet();
  Mover mover(8);
  std::atomic_flag finished;
  mover.on_finish = [&] { finished.test_and_set(), finished.notify_one(); };
  link.add_threads(mover);
  mover.add({.route = Route::kFromRemote, .to = 0});
  mover.dispatch();
  finished.wait(false);
  require(mover.collect().at(0)->succeeded == echo->is_sound());
}

// However the bytes fall into tokens, the stream joins to the whole.
void fuzz_matchers(Input input) {
  FuzzedDataProvider data(reinterpret_cast<const std::uint8_t*>(input.data()), input.size());
  const auto text = [&](std::size_t most) {
    std::string made = data.ConsumeRandomLengthString(most);
    for (char& byte : made) byte = "<>/ab\n"[static_cast<unsigned char>(byte) % 6];
    return made;
  };
  const auto markers = std::make_shared<Markers>(text(8), text(8) + ">", std::vector<Token>{});
  const auto holds = [](Input outer, Input inner) { return outer.find(inner) != Input::npos; };
  if (!markers->open.empty() &&
      (holds(markers->open, markers->close) || holds(markers->close, markers->open)))
    return;
  std::vector<std::string> stops{text(6) + "a", text(6) + "\xc3\xa9"};
  const StopScope scope = data.ConsumeBool() ? StopScope::kAll : StopScope::kAnswer;
  TextDecoder decoder;
  decoder.use_markers(markers, markers->open.empty() || data.ConsumeBool());
  while (data.remaining_bytes() > 0) {
    decoder.watch_for(stops, scope);
    Delta streamed;
    std::size_t position = 0;
    for (int left = data.ConsumeIntegralInRange(1, 30); left > 0 && !decoder.stopped(); --left) {
      const std::string piece = data.ConsumeBool() ? text(5) : data.ConsumeRandomLengthString(5);
      decoder.would_close(piece);
      decoder.push(piece, data.ConsumeIntegralInRange(0, 15) == 15,
                   static_cast<TextDecoder::Source>(data.ConsumeIntegralInRange(0, 1)));
      decoder.match_stops(stops);
      position = decoder.read(position, streamed);
    }
    decoder.finish(stops, true);
    decoder.read(position, streamed);
    Delta whole;
    decoder.read(0, whole);
    require(streamed.text == whole.text && streamed.reasoning == whole.reasoning);
    require(streamed.text_with_reasoning == whole.text_with_reasoning);
    decoder = decoder.fork();
  }
}

}  // namespace
}  // namespace reasoning_core

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace reasoning_core;
  static const auto target =
      std::map<std::string, void (*)(Input)>{
          {"safetensors", fuzz_safetensors}, {"config", fuzz_config},
          {"disk_cache", fuzz_disk_cache},   {"saved_tree", fuzz_saved_tree},
          {"remote_page", fuzz_remote_page}, {"matchers", fuzz_matchers},
      }
          .at(std::getenv("FUZZ_TARGET"));
  allowing_errors([&] { target({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
