#include "tiers/file_system.h"

#include <fcntl.h>
#include <linux/io_uring.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>

namespace reasoning_core {
namespace {

// By default, the kernel makes the completion queue twice as long as the submission queue.
constexpr unsigned kCqEntries = 2 * Ring::kEntries;

// Returns a queue's head or tail counter, which is shared with the kernel.
std::atomic_ref<unsigned> counter(std::byte* queues, unsigned offset) {
  return std::atomic_ref(*reinterpret_cast<unsigned*>(queues + offset));
}

long enter(int ring, unsigned to_submit, unsigned to_await) {
  return ::syscall(__NR_io_uring_enter, ring, to_submit, to_await, IORING_ENTER_GETEVENTS, nullptr,
                   0);
}

}  // namespace

void run_blocking(Io& io) {
  io.error = 0;
  for (std::size_t done = 0; done < io.bytes.size() && io.error == 0;) {
    const std::span<std::byte> rest = io.bytes.subspan(done);
    const auto at = static_cast<off_t>(io.offset + done);
    const ssize_t moved = io.write ? ::pwrite(io.fd, rest.data(), rest.size(), at)
                                   : ::pread(io.fd, rest.data(), rest.size(), at);
    if (moved > 0) done += moved;
    if (moved == 0) io.error = ENODATA;
    if (moved < 0 && errno != EINTR) io.error = errno;
  }
}

Ring::Mapped Ring::map(std::size_t bytes, std::uint64_t offset) const {
  void* start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd_.get(),
                       static_cast<off_t>(offset));
  return {start == MAP_FAILED ? nullptr : static_cast<std::byte*>(start), {bytes}};
}

std::unique_ptr<Ring> Ring::create() {
  io_uring_params layout{};
  std::unique_ptr<Ring> ring(new Ring);
  ring->fd_ = Descriptor(static_cast<int>(::syscall(__NR_io_uring_setup, kEntries, &layout)));
  if (!ring->fd_) return nullptr;
  // Linux has had this feature since 5.4.
  if ((layout.features & IORING_FEAT_SINGLE_MMAP) == 0) {
    errno = ENOSYS;
    return nullptr;
  }
  ring->queues_ = ring->map(std::max(layout.sq_off.array + kEntries * sizeof(unsigned),
                                     layout.cq_off.cqes + kCqEntries * sizeof(io_uring_cqe)),
                            IORING_OFF_SQ_RING);
  ring->sqes_ = ring->map(kEntries * sizeof(io_uring_sqe), IORING_OFF_SQES);
  if (!ring->queues_ || !ring->sqes_) return nullptr;
  ring->sq_tail_ = layout.sq_off.tail;
  ring->sq_array_ = layout.sq_off.array;
  ring->cq_head_ = layout.cq_off.head;
  ring->cq_tail_ = layout.cq_off.tail;
  ring->cqes_ = layout.cq_off.cqes;
  return ring;
}

// Operations that the kernel leaves in the queue would be submitted with the next batch. So after a
// partial submission, the ring is marked as broken and gets no next batch.
unsigned Ring::submit(std::span<Io> batch) {
  const auto tail = counter(queues_.get(), sq_tail_);
  const auto count = static_cast<unsigned>(batch.size());
  for (unsigned i = 0; i < count; ++i) {
    io_uring_sqe& request = reinterpret_cast<io_uring_sqe*>(sqes_.get())[i] = {};
    request.opcode = batch[i].write ? IORING_OP_WRITE : IORING_OP_READ;
    request.fd = batch[i].fd;
    request.addr = reinterpret_cast<std::uintptr_t>(batch[i].bytes.data());
    request.len = static_cast<unsigned>(batch[i].bytes.size());
    request.off = batch[i].offset;
    request.user_data = i;
    reinterpret_cast<unsigned*>(queues_.get() + sq_array_)[(tail + i) % kEntries] = i;
  }
  tail += count;
  const long taken = enter(fd_.get(), count, 0);
  broken_ = std::cmp_not_equal(taken, count);
  return static_cast<unsigned>(std::max(0L, taken));
}

void Ring::run(std::span<Io> batch, const OverlappedWork& meanwhile) {
  std::array<bool, kEntries> whole{};
  const auto head = counter(queues_.get(), cq_head_);
  const unsigned taken = broken_ ? 0 : submit(batch);
  if (meanwhile) meanwhile();
  // The kernel owns the buffers until their completions arrive, so this loop goes on even if a wait
  // fails.
  for (unsigned left = taken; left > 0; --left, ++head) {
    while (head == counter(queues_.get(), cq_tail_)) enter(fd_.get(), 0, left);
    const auto& result = reinterpret_cast<io_uring_cqe*>(queues_.get() + cqes_)[head % kCqEntries];
    whole[result.user_data] = std::cmp_equal(result.res, batch[result.user_data].bytes.size());
  }
  for (std::size_t i = 0; i < batch.size(); ++i) {
    if (!whole[i]) run_blocking(batch[i]);
  }
}

Descriptor FileSystem::open(const std::filesystem::path& path, int flags) {
  return Descriptor(::open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW, S_IRUSR | S_IWUSR));
}

void FileSystem::run(Ring* ring, std::span<Io> batch, const OverlappedWork& meanwhile) {
  if (ring) {
    ring->run(batch, meanwhile);
  } else {
    if (meanwhile) meanwhile();
    std::ranges::for_each(batch, run_blocking);
  }
}

}  // namespace reasoning_core
