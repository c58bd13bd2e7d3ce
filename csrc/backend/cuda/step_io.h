#pragma once

#include <cstring>
#include <span>
#include <vector>

#include "backend/cuda/kernels.h"
#include "backend/cuda/runtime.h"
#include "base/numeric.h"

namespace reasoning_core::cuda {

// All that crosses the bus in a step: one upload before its kernels, and one download after them.
class StepIo {
 public:
  explicit StepIo(const Stream& stream);

  void clear();
  template <class Items>
  WordRange add(const Items& items) {
    const auto bytes = std::as_bytes(std::span(items));
    const WordRange range{round_up(count_of(words_), kAlignment),
                          static_cast<int>(bytes.size() / sizeof(Word))};
    words_.resize(range.first + range.count);
    if (!bytes.empty()) std::memcpy(&words_[range.first], bytes.data(), bytes.size());
    return range;
  }
  // Makes room in the download, and gives its first word.
  int expect(int words);

  // Ends the adding. Addresses on the GPU hold from here until the next clear().
  void upload();
  template <class T>
  const T* uploaded(WordRange range) const {
    return reinterpret_cast<const T*>(upload_.data<Word>() + range.first);
  }
  Word* to_download() const { return download_.data<Word>(); }

  void download() const;
  // Once the stream has been waited for.
  template <class T>
  std::span<const T> downloaded(int first_word, int count) const {
    return {reinterpret_cast<const T*>(pinned_download_.data<Word>() + first_word),
            static_cast<std::size_t>(count)};
  }

 private:
  static constexpr int kAlignment = kChunkBytes / sizeof(Word);

  void reserve(std::size_t upload_bytes, std::size_t download_bytes);

  const Stream* stream_;
  std::vector<Word> words_;
  int expected_ = 0;
  PinnedMemory pinned_upload_, pinned_download_;
  DeviceMemory upload_, download_;
};

}  // namespace reasoning_core::cuda
