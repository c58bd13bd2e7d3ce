#include "backend/cuda/step_io.h"

#include <limits>

#include "base/fail.h"

namespace reasoning_core::cuda {
namespace {

// Both buffers start at this size, which few steps exceed.
constexpr std::size_t kUsualBytes = std::size_t{1} << 20;

}  // namespace

StepIo::StepIo(const Stream& stream) : stream_(&stream) { reserve(kUsualBytes, kUsualBytes); }

void StepIo::reserve(std::size_t upload_bytes, std::size_t download_bytes) {
  pinned_upload_.grow_to(upload_bytes);
  upload_.grow_to(upload_bytes);
  pinned_download_.grow_to(download_bytes);
  // New memory is zeroed, because a sample that fails leaves part of its result unwritten, and that
  // part is downloaded all the same.
  if (download_.grow_to(download_bytes)) download_.fill(0, *stream_);
}

void StepIo::clear() {
  contents_.clear();
  words_.clear();
  expected_ = 0;
}

int StepIo::expect(int words) {
  if (words > std::numeric_limits<int>::max() - expected_) {
    fail(ErrorCode::kCapacity, "a step asks for over 8 GiB of results. Lower max_batch.");
  }
  expected_ += words;
  return expected_ - words;
}

void StepIo::upload() {
  const std::size_t bytes = (contents_words() + words_.size()) * sizeof(Word);
  reserve(bytes, expected_ * sizeof(Word));
  constexpr int kEntryWords = sizeof(ListEntry) / sizeof(Word);
  for (int i = 0; i < count_of(contents_); ++i) {
    const auto [first, size] = contents_[i];
    pinned_upload_.data<ListEntry>()[i] = {contents_words() - i * kEntryWords + first, size};
  }
  std::ranges::copy(words_, pinned_upload_.data<Word>() + contents_words());
  stream_->upload(upload_.data(), pinned_upload_.data(), bytes);
}

void StepIo::download() const {
  stream_->download(pinned_download_.data(), download_.data(), expected_ * sizeof(Word));
}

}  // namespace reasoning_core::cuda
