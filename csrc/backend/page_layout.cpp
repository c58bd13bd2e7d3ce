#include "backend/page_layout.h"

#include <algorithm>

#include "base/fail.h"
#include "base/memory.h"

namespace reasoning_core {
namespace {

// A slot has the size of a page's KV. A model without full attention would have none, so one in so
// many of its window layers keeps all its positions there.
constexpr int kWindowLayersForEachKept = 8;
// Offsets within a slot are ints.
constexpr std::size_t kMaxPageBytes = std::size_t{1} << 30;

void check_page_size(std::size_t bytes) {
  if (bytes == 0)
    fail(ErrorCode::kModel, "the model has no attention layer and no recurrent layer");
  if (bytes > kMaxPageBytes) {
    fail(ErrorCode::kModel, "a page of this model's KV takes ", format_bytes(bytes),
         ", and the limit is ", format_bytes(kMaxPageBytes));
  }
}

// Lays out one part, by filling one slot after another.
class PartCutter {
 public:
  explicit PartCutter(std::size_t slot_bytes) : slot_bytes_(static_cast<int>(slot_bytes)) {}

  int slots() const { return slot_ + (used_ > 0 ? 1 : 0); }

  void place(Strip& strip, int units) {
    if (strip.unit_bytes == 0) return;
    strip.first = {slot_, used_};
    strip.in_first_slot = (slot_bytes_ - used_) / strip.unit_bytes;
    strip.in_other_slots = slot_bytes_ / strip.unit_bytes;
    const PlaceInPart last = strip.place_of(units - 1);
    slot_ = last.slot;
    used_ = last.offset + strip.unit_bytes;
  }

 private:
  int slot_bytes_;
  int slot_ = 0;
  int used_ = 0;
};

}  // namespace

PageLayout::PageLayout(const ModelSpec& spec,
                       const std::function<std::size_t(const AttentionSpec&)>& head_bytes)
    : shares_(spec.layers.size()), recurrent_(spec.layers.size()) {
  for (int index = 0; index < layers(); ++index) {
    const LayerSpec& layer = spec.layers[index];
    if (layer.recurrent()) recurrent_[index] = RecurrentLayout(*layer.recurrent());
    const AttentionSpec* attention = layer.attention();
    if (!attention || attention->kv_source) continue;
    shares_[index] = {.recent_slot = spec.sliding_window(index) > 0 ? 0 : kInKv,
                      .head_bytes = head_bytes(*attention),
                      .kv_heads = attention->kv_heads};
  }
  place_kv(spec);
  check_page_size(page_bytes_);
  place_parts(spec);
  assign_views(spec);
}

void PageLayout::place_kv(const ModelSpec& spec) {
  const bool has_full_attention = std::ranges::any_of(shares_, &Share::kv_bytes);
  std::size_t end = 0;
  int windows = 0;
  for (int index = 0; index < layers(); ++index) {
    Share& share = shares_[index];
    if (!has_full_attention && share.bytes() > 0 && windows++ % kWindowLayersForEachKept == 0)
      share.recent_slot = kInKv;
    share.offset = end;
    end += share.kv_bytes();
    // A slot must also have room for whatever cannot be cut.
    page_bytes_ = std::max({page_bytes_, end, share.bytes()});
    if (spec.layers[index].recurrent())
      page_bytes_ = std::max(page_bytes_, recurrent_[index].largest_unit());
  }
  page_bytes_ = round_up(page_bytes_, kPageAlignment);
}

// The heads' states come before all the smaller units, since they usually fill their slots exactly.
void PageLayout::place_parts(const ModelSpec& spec) {
  PartCutter recent(page_bytes_);
  PartCutter state(page_bytes_);
  for (int index = 0; index < layers(); ++index) {
    if (const RecurrentSpec* layer = spec.layers[index].recurrent())
      state.place(recurrent_[index].states, layer->value_heads);
    Share& share = shares_[index];
    if (share.recent_slot == kInKv) continue;
    Strip whole{.unit_bytes = static_cast<int>(share.bytes())};
    recent.place(whole, 1);
    share.recent_slot = whole.place_of(0).slot;
    share.offset = whole.place_of(0).offset;
    const int pages = pages_for(spec.sliding_window(index) - 1);
    parts_.window_pages = std::max({parts_.window_pages, pages, 1});
  }
  for (int index = 0; index < layers(); ++index) {
    const RecurrentSpec* layer = spec.layers[index].recurrent();
    if (!layer) continue;
    RecurrentLayout& own = recurrent_[index];
    state.place(own.key_tails, 2 * layer->key_heads);
    state.place(own.value_tails, layer->value_heads);
    recent.place(own.key_inputs, 2 * layer->key_heads);
    recent.place(own.value_inputs, layer->value_heads);
    recent.place(own.keys, layer->key_heads);
    recent.place(own.updates, layer->value_heads);
  }
  parts_.recent_slots = recent.slots();
  parts_.state_slots = state.slots();
}

void PageLayout::assign_views(const ModelSpec& spec) {
  for (int index = 0; index < layers(); ++index) {
    const AttentionSpec* attention = spec.layers[index].attention();
    if (!attention) continue;
    Share& share = shares_[index];
    if (attention->kv_source) {
      share = shares_[*attention->kv_source];
      share.kv_heads = 0;
      continue;
    }
    const int window = spec.sliding_window(index);
    const AttentionView view{window > 0 ? window : kNoWindow, share.recent_slot != kInKv};
    share.view = static_cast<int>(std::ranges::find(views_, view) - views_.begin());
    if (share.view == count_of(views_)) views_.push_back(view);
  }
}

}  // namespace reasoning_core
