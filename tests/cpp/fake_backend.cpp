#include "fake_backend.h"

#include <thread>

#include "base/hash.h"

namespace reasoning_core::test {
namespace {

// A position's KV is hash_step(the sum of the KV before it, its token).
std::uint64_t sum_of_kv(const Tokens& path) {
  std::uint64_t sum = 0;
  for (const Token token : path) sum += hash_step(sum, token);
  return sum;
}

Token draw(std::uint64_t state, std::uint64_t noise_key, int alphabet) {
  return static_cast<Token>(hash_step(state, noise_key) % alphabet);
}

float logprob(std::uint64_t state, Token token) {
  return -static_cast<float>(hash_step(state, token) % 1'000'000);
}

std::shared_ptr<EngineCore> make_core(FakeBackend* backend, const EngineOptions& options,
                                      Vocabulary vocabulary, int context_length,
                                      std::unique_ptr<Storage> storage = nullptr) {
  ModelDescription model;
  model.spec.context_length = context_length;
  model.spec.vocab_size = count_of(vocabulary.pieces);
  model.vocabulary = std::move(vocabulary);
  return EngineCore::create(std::move(model), std::unique_ptr<Backend>(backend), options,
                            std::move(storage));
}

}  // namespace

Token FakeBackend::expected_token(const Tokens& path, std::uint64_t seed, std::uint64_t index,
                                  int alphabet) {
  std::uint64_t path_hash = 0;
  for (const Token token : path) path_hash = hash_step(path_hash, token);
  return draw(sum_of_kv(path), hash_step(hash_step(hash_step(0, seed), index), path_hash),
              alphabet);
}

float FakeBackend::expected_logprob(const Tokens& path, Token token) {
  return logprob(sum_of_kv(path), token);
}

std::uint64_t* FakeBackend::kv(Slot slot) const {
  if (slot < 0 || slot >= pages_ + host_pages_) throw std::out_of_range("no such slot");
  return reinterpret_cast<std::uint64_t*>(page(slot));
}

std::unique_ptr<PageCopier> FakeBackend::new_copier() const {
  struct Copier final : PageCopier {
    explicit Copier(const FakeBackend* backend) : backend(backend) {}
    void copy(std::span<const PageCopy> copies) override {
      for (const PageCopy& one : copies)
        std::copy_n(backend->page(one.from), kPageAlignment, backend->page(one.to));
    }
    const FakeBackend* backend;
  };
  return std::make_unique<Copier>(this);
}

std::uint64_t FakeBackend::read_path(const Step& step, const Row& row, int end) const {
  std::uint64_t sum = 0;
  int first = row.position / kPageTokens * kPageTokens;
  for (int page = row.page; page >= 0; page = step.pages[page].parent, first -= kPageTokens) {
    const std::uint64_t* values = kv(step.pages[page].slot);
    for (int i = std::min(kPageTokens, end - first); i > 0; --i) sum += values[i - 1];
  }
  return sum;
}

void FakeBackend::launch(const Step& step) {
  if (on_step) on_step(step);
  for (const PageCopy& copy : step.copies) {
    std::copy_n(kv(copy.from), copy.positions, kv(copy.to));
  }
  for (const Row& row : step.rows) {
    if (!row.writes_kv) continue;
    kv(step.pages[row.page].slot)[row.position % kPageTokens] =
        hash_step(read_path(step, row, row.position), row.token);
  }
  result_.samples.clear();
  for (const Sample& sample : step.samples) {
    const Row& row = step.rows[sample.row];
    const std::uint64_t state = read_path(step, row, row.position + 1);
    Token token = sample.forced;
    if (token == kNoToken) {
      token = script ? script(row.position + 1) : draw(state, sample.noise_key, alphabet);
    }
    result_.samples.push_back({token, logprob(state, token), {}, {}});
  }
}

StepResult& FakeBackend::wait() {
  std::unique_lock lock(mutex_);
  held_ = paused_;
  changed_.wait(lock, [this] { return !held_; });
  return result_;
}

void FakeBackend::pause() {
  const std::scoped_lock lock(mutex_);
  paused_ = true;
}

void FakeBackend::resume() {
  const std::scoped_lock lock(mutex_);
  paused_ = held_ = false;
  changed_.notify_all();
}

bool FakeBackend::in_flight() {
  const std::scoped_lock lock(mutex_);
  return held_;
}

void FakeBackend::finish_step() {
  const std::scoped_lock lock(mutex_);
  held_ = false;
  changed_.notify_all();
}

FakeEngine::FakeEngine(int pages, const EngineOptions& options, Vocabulary vocabulary,
                       int context_length)
    : backend(new FakeBackend(pages)),
      core(make_core(backend, options, std::move(vocabulary), context_length)),
      engine(core) {}

FakeEngine::FakeEngine(FakeBackend* backend, std::unique_ptr<Storage> storage,
                       const EngineOptions& options)
    : backend(backend),
      core(make_core(backend, options, byte_vocabulary(), 1 << 17, std::move(storage))),
      engine(core) {}

bool FakeEngine::settle() {
  while (!backend->in_flight()) {
    const Stats stats = engine.stats();
    if (stats.runs_running + stats.runs_waiting == 0) return false;
    while_settling();
    std::this_thread::yield();
  }
  return true;
}

bool FakeEngine::step() {
  if (settle()) backend->finish_step();
  return settle();
}

void FakeEngine::check_integrity() const {
  const auto lock = core->lock();
  core->cache().check_integrity(2 * static_cast<int>(core->stats().transfers_pending));
}

}  // namespace reasoning_core::test
