#pragma once

#include <cstring>
#include <ranges>
#include <span>
#include <vector>

#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {

// This names a List until the upload has an address. `size` is what the kernels will find there.
template <class Item>
struct ListHandle {
  int entry = 0;
  int size = 0;
};

// StepIo batches everything that one step (a forward pass) sends between the host and the GPU into
// one upload before its kernels, and one download after them. Both buffers are addressed in 32-bit
// words.
//
// A step calls clear(), then add() and expect() as often as it needs, and then upload(). After
// launching its kernels it calls download(), waits for the stream, and reads its results with
// downloaded().
class StepIo {
 public:
  explicit StepIo(const Stream& stream);

  void clear();
  // Appends a copy of `items` to the upload, and returns their place in it.
  template <class Items>
  WordRange add(const Items& items) {
    const auto bytes = std::as_bytes(std::span(items));
    const WordRange range{round_up(count_of(words_), kAlignment),
                          static_cast<int>(bytes.size() / sizeof(Word))};
    words_.resize(range.first + range.count);
    if (!bytes.empty()) std::memcpy(&words_[range.first], bytes.data(), bytes.size());
    return range;
  }
  template <class Items, class Item = std::ranges::range_value_t<Items>>
  ListHandle<Item> add_list(const Items& items) {
    contents_.push_back({add(items).first, count_of(items)});
    return {count_of(contents_) - 1, count_of(items)};
  }
  // Reserves `words` words of the download, and returns the index of the first.
  int expect(int words);

  // Queues the copy to the GPU, after which nothing more may be added. The GPU addresses from
  // uploaded() and to_download() are valid from this call until the next clear().
  void upload();
  template <class T>
  const T* uploaded(WordRange range) const {
    return reinterpret_cast<const T*>(upload_.data<Word>() + contents_words() + range.first);
  }
  template <class Item>
  List<Item> list(ListHandle<Item> handle) const {
    return {upload_.data<ListEntry>() + handle.entry};
  }
  // Returns the GPU address of the download's first word, for the kernels that write results.
  Word* to_download() const { return download_.data<Word>(); }

  void download() const;
  // Returns `count` results from the download. The caller must have waited for the stream since
  // download().
  template <class T>
  std::span<const T> downloaded(int first_word, int count) const {
    return {reinterpret_cast<const T*>(pinned_download_.data<Word>() + first_word),
            static_cast<std::size_t>(count)};
  }

 private:
  static constexpr int kAlignment = kChunkBytes / sizeof(Word);

  // The table of contents grows in large strides, so that what follows it seldom moves.
  int contents_words() const {
    return round_up(count_of(contents_), 64) * int{sizeof(ListEntry) / sizeof(Word)};
  }
  void reserve(std::size_t upload_bytes, std::size_t download_bytes);

  const Stream* stream_;
  // Until upload(), these offsets count from the start of `words_`.
  std::vector<ListEntry> contents_;
  std::vector<Word> words_;
  int expected_ = 0;
  PinnedMemory pinned_upload_, pinned_download_;
  DeviceMemory upload_, download_;
};

}  // namespace reasoning_core::cuda
