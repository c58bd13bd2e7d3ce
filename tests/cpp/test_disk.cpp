// The disk cache, on real files and threads.
#include <fcntl.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "conformance.h"
#include "manual_tiers.h"
#include "nudged_tensors.h"

namespace reasoning_core::test {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kRecordBytes = kPageAlignment + kEntryBytes;

class FaultyFiles final : public FileSystem {
 public:
  Descriptor open(const fs::path& path, int flags) override {
    if (!refuses_direct || (flags & O_DIRECT) == 0) return FileSystem::open(path, flags);
    errno = EINVAL;
    return Descriptor();
  }

  std::unique_ptr<Ring> new_ring() override {
    errno = ring_error;
    return ring_error == 0 ? Ring::create() : nullptr;
  }

  void run(Ring* ring, std::span<Io> batch, const OverlappedWork& meanwhile) override {
    if (!instead) return FileSystem::run(ring, batch, meanwhile);
    if (meanwhile) meanwhile();
    const std::scoped_lock lock(mutex_);
    std::ranges::for_each(batch, instead);
  }

  bool refuses_direct = false;
  int ring_error = 0;
  std::function<void(Io&)> instead;

 private:
  std::mutex mutex_;
};

// A folder, and engines that start on it one after another.
struct Cache {
  FakeEngine start(int pool = 64, int host_pages = 0) {
    auto backend = std::make_unique<FakeBackend>(pool, host_pages);
    auto storage = std::make_unique<Storage>(kPageAlignment);
    const auto warn = [this](const std::string& message) { warnings.push_back(message); };
    storage->connect_disk(
        *backend,
        std::make_unique<DiskStore>(folder, records * kRecordBytes, kPageAlignment, files, warn),
        {});
    storage->connect_host(*backend);
    return {backend.release(), std::move(storage)};
  }

  // Starts, answers rightly and stops. Gives the cached tokens.
  int serve(const Tokens& prompt, const std::string& cache_namespace = {}) {
    FakeEngine fake = start();
    const Output output = generate(fake.engine, prompt, for_tokens(2), 0, cache_namespace);
    check_output(prompt, output);
    stats = fake.engine.stats();
    return output.usage.cached_tokens;
  }

  fs::path file(const char* extension) const {
    return FilePair{kDiskFormat, kPageAlignment, folder}.file(extension);
  }
  std::size_t bytes() const {
    std::size_t total = 0;
    for (const auto& entry : fs::directory_iterator(folder)) total += entry.file_size();
    return total;
  }
  int warnings_about(const char* subject) const {
    return static_cast<int>(std::ranges::count_if(
        warnings, [&](const std::string& one) { return one.find(subject) != std::string::npos; }));
  }

  TemporaryFolder parent;
  fs::path folder = parent.path / "cache";
  std::size_t records = 100;
  std::shared_ptr<FaultyFiles> files = std::make_shared<FaultyFiles>();
  std::vector<std::string> warnings;
  Stats stats;
};

const Tokens kPrompt = some_tokens(10 * kPageTokens);
constexpr int kWhole = 10 * kPageTokens;

void flip_byte(const fs::path& path, std::size_t offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
  file.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ 0x10));
}

// Runs that share prefixes and outgrow a pool of 12 pages.
void crowd(FakeEngine& fake, std::mt19937& random) {
  std::vector<Prompt> prompts;
  for (int i = 0; i < 5; ++i)
    prompts.push_back({some_tokens(1 + below(random, 150), below(random, 4))});
  const std::vector<Run> runs = fake.engine.generate(prompts, for_tokens(100, below(random, 2)));
  for (int i = 0; i < 5; ++i) check_output(prompts[i].tokens, runs[i].node().output());
}

TEST_CASE("the stored hashes give their published values") {
  const auto bytes = [](std::string_view text) { return std::as_bytes(std::span(text)); };
  const Digest digest = Sha256().add_bytes(bytes("abc")).finish();
  CHECK(std::vector<int>(digest.begin(), digest.begin() + 6) ==
        std::vector{0xba, 0x78, 0x16, 0xbf, 0x8f, 0x01});
  CHECK(digest.back() == 0xad);
  CHECK(checksum({}) == 0xef46db3751d8e999);
  CHECK(checksum(bytes("Nobody inspects the spammish repetition")) == 0xfbcea83c8a378bf1);
}

TEST_CASE("pages outlive the engine, in private files, with or without the fast paths") {
  for (const int ring_error : {0, EPERM, ENOSYS, ENOMEM}) {
    for (const bool refuses_direct : {false, true}) {
      Cache cache;
      cache.files->ring_error = ring_error;
      cache.files->refuses_direct = refuses_direct;
      CHECK(cache.serve(kPrompt) == 0);
      if (ring_error != 0 || refuses_direct) CHECK(cache.warnings.size() == 1);
      CHECK(cache.serve(kPrompt) == kWhole);
      CHECK(cache.stats.disk_hits == 10);
      for (const fs::path& path : {cache.folder, cache.file("pages"), cache.file("index")}) {
        CHECK((fs::status(path).permissions() & ~fs::perms::owner_all) == fs::perms::none);
      }
    }
  }
}

TEST_CASE("O_DIRECT that is refused only when it is used costs a warning and no page") {
  Cache cache;
  cache.files->instead = [](Io& io) {
    if ((::fcntl(io.fd, F_GETFL) & O_DIRECT) == 0) return run_blocking(io);
    io.error = EINVAL;
  };
  cache.serve(kPrompt);
  CHECK(cache.warnings_about("O_DIRECT") == 1);
  CHECK(cache.serve(kPrompt) == kWhole);
  CHECK(cache.stats.disk_errors == 0);
}

TEST_CASE("a cache of format 1 opens whole") {
  Cache cache;
  fs::copy(FIXTURES "/disk_cache_1", cache.folder);
  CHECK(cache.serve(some_tokens(2 * kPageTokens), "fixture") == 2 * kPageTokens);
}

TEST_CASE("a page that is cut short, altered or deleted is a miss, and is stored again") {
  Cache cache;
  cache.serve(kPrompt);
  int errors = 0;
  SUBCASE("cut short") {
    fs::resize_file(cache.file("pages"), 8 * kPageAlignment + 100), errors = 2;
  }
  SUBCASE("altered") { flip_byte(cache.file("pages"), 3 * kPageAlignment + 5), errors = 1; }
  SUBCASE("deleted") { fs::remove(cache.file("pages")), errors = 10; }
  SUBCASE("its entry altered") { flip_byte(cache.file("index"), 4 * kEntryBytes + 35); }
  SUBCASE("the index cut short") { fs::resize_file(cache.file("index"), 5 * kEntryBytes + 9); }
  CHECK(inspect_disk_cache(cache.folder, true, [] {}).at(0).damaged == errors);
  CHECK(cache.serve(kPrompt) < kWhole);
  CHECK(cache.stats.disk_errors == errors);
  CHECK(cache.serve(kPrompt) == kWhole);
}

TEST_CASE("keys tell apart where a namespace ends, and what comes before a page") {
  const auto key = [](std::string_view a, std::string_view b) {
    return Sha256().add_list(a).add_list(b).finish();
  };
  CHECK(key("ab", "c") != key("a", "bc"));
  Cache cache;
  cache.serve(kPrompt, "ab");
  CHECK(cache.serve(kPrompt, "a") == 0);
  CHECK(cache.serve(Tokens(kPrompt.begin() + kPageTokens, kPrompt.end()), "ab") == 0);
  Tokens other = kPrompt;
  ++other[0];
  CHECK(cache.serve(other, "ab") == 0);
  CHECK(cache.serve(kPrompt, "ab") == kWhole);
}

TEST_CASE("a change to any weight, the RoPE or a precision gives no hit") {
  const TemporaryFolder folder;
  const auto cached_with = [&](const std::function<void(TinyModel&)>& change) {
    TinyModel model(16, 1, 1, 8, DType::kF32, true);
    model.options.disk_cache = folder.path;
    change(model);
    Engine engine = model.engine(targets().front());
    return generate(engine, some_tokens(64), for_tokens(1)).usage.cached_tokens;
  };
  const auto nudge = [](const std::string& name) {
    return [=](TinyModel& model) {
      model.weights = find_weights(model.spec, NudgedTensors(16, name));
    };
  };
  CHECK(cached_with([](TinyModel&) {}) == 0);
  CHECK(cached_with(nudge("model.layers.0.mlp.down_proj.weight")) == 0);
  CHECK(cached_with(nudge("model.layers.1.self_attn.k_proj.bias")) == 0);
  CHECK(cached_with(nudge("model.layers.1.input_layernorm.weight")) == 0);
  CHECK(cached_with([](TinyModel& model) {
          model.spec.layers[0].attention()->rope->frequencies[1] *= 2;
        }) == 0);
  CHECK(cached_with([](TinyModel& model) { model.spec.norm_epsilon *= 2; }) == 0);
  CHECK(cached_with([](TinyModel& model) { model.options.kv_dtype = Precision::kInt8; }) == 0);
  CHECK(cached_with([](TinyModel& model) { model.options.weights = Precision::kInt8; }) == 0);
  CHECK(cached_with([](TinyModel& model) { model.options.weights = Precision::kInt4; }) == 0);
  CHECK(cached_with([](TinyModel&) {}) == 64);
  CHECK(cached_with(nudge("no such tensor")) == 64);
}

TEST_CASE("a second engine on the folder is refused, until the first closes") {
  Cache cache;
  FakeEngine first = cache.start();
  CHECK(error_of([&] { cache.start(); }) == ErrorCode::kBusy);
  CHECK(error_of([&] { clear_disk_cache(cache.folder); }) == ErrorCode::kBusy);
  first.engine.close();
  cache.serve(kPrompt);
}

TEST_CASE("the cap holds against ten times as much, other models' files and a smaller cap") {
  Cache cache;
  cache.records = 30;
  for (int i = 0; i < 30; ++i) cache.serve(some_tokens(kWhole, i));
  CHECK(cache.bytes() == 30 * kRecordBytes);
  CHECK(cache.serve(some_tokens(kWhole, 28)) == kWhole);
  CHECK(cache.serve(some_tokens(kWhole, 0)) == 0);
  CHECK(cache.serve(some_tokens(kWhole, 28)) == kWhole);  // Its use outlived the restarts.

  for (const auto& [name, records] :
       {std::pair{"kv1-8192.pages", 20}, {"kv2-4096.pages", 5}, {"kv1.pages", 0}}) {
    std::ofstream(cache.folder / name) << std::string(records * kRecordBytes, 'x');
  }
  cache.records = 20;
  cache.serve(kPrompt);
  CHECK(cache.bytes() <= 20 * kRecordBytes);
  CHECK(cache.serve(kPrompt) == kWhole);
  clear_disk_cache(cache.folder);
  CHECK(std::distance(fs::directory_iterator(cache.folder), {}) == 1);
}

TEST_CASE("a prefix in steady use stays on a disk that everything else passes through") {
  Cache cache;
  cache.records = 30;
  {
    FakeEngine fake = cache.start();
    for (int i = 0; i < 40; ++i) {
      generate(fake.engine, joined(kPrompt, some_tokens(100, i + 1)), for_tokens(1));
      while (fake.engine.stats().transfers_pending > 0) std::this_thread::yield();
    }
  }
  CHECK(cache.serve(kPrompt) == kWhole);
}

TEST_CASE("when the disk fills during a write, runs go on with one warning and nothing torn hits") {
  Cache cache;
  cache.files->refuses_direct = true;
  cache.files->instead = [](Io& io) {
    constexpr std::size_t kRoom = 6 * kPageAlignment + 100;
    if (!io.write || io.offset + io.bytes.size() <= kRoom) return run_blocking(io);
    Io part{io.fd, true, io.bytes.first(kRoom - std::min<std::size_t>(kRoom, io.offset)),
            io.offset};
    run_blocking(part);
    io.error = ENOSPC;
  };
  std::mt19937 random(1);
  {
    FakeEngine fake = cache.start(12);
    for (int round = 0; round < 5; ++round) crowd(fake, random);
    CHECK(fake.engine.stats().disk_errors > 0);
  }
  CHECK(cache.warnings_about("No space left") == 1);
  const FilePairReport report = inspect_disk_cache(cache.folder, true, [] {}).at(0);
  CHECK(report.pages == 6);
  CHECK(report.damaged == 0);
}

TEST_CASE("torn and lost writes, flipped bytes and I/O errors never give a wrong token") {
  Stats total;
  for (int seed = 0; seed < seed_count(5); ++seed) {
    INFO("seed ", seed);
    Cache cache;
    cache.files->refuses_direct = true;
    cache.files->instead = [random = std::mt19937(seed)](Io& io) mutable {
      const int fault = io.bytes.empty() ? -1 : below(random, 25);
      Io real = io;
      if (fault == 0 && io.write) real.bytes = io.bytes.first(below(random, count_of(io.bytes)));
      if (fault == 1 && io.write) return;
      if (fault == 2) real.offset += io.bytes.size() * (io.offset == 0 ? 1 : -1);
      run_blocking(real);
      io.error = fault == 3 ? EIO : fault == 4 ? ENOSPC : real.error;
      if (fault != 5) return;
      std::byte flipped = ~io.bytes[0];
      Io flip{io.fd, true, {&flipped, 1}, io.offset};
      run_blocking(flip);
    };
    std::mt19937 random(seed);
    for (int life = 0; life < 4; ++life) {
      FakeEngine fake = cache.start(12, life % 2 * 5);
      for (int round = 0; round < 3; ++round) crowd(fake, random);
      fake.check_integrity();
      total.disk_hits += fake.engine.stats().disk_hits;
      total.disk_errors += fake.engine.stats().disk_errors;
    }
  }
  CHECK(std::min(total.disk_hits, total.disk_errors) > 0);
}

TEST_CASE("a process that is killed at any moment leaves a cache that opens and is right") {
  Cache cache;
  cache.records = 60;
  std::mt19937 random(1);
  std::int64_t hits = 0;
  for (int kill = 0; kill < seed_count(5); ++kill) {
    const pid_t child = ::fork();
    REQUIRE(child >= 0);
    if (child == 0) {
      FakeEngine doomed = cache.start(12);
      while (true) crowd(doomed, random);
    }
    std::this_thread::sleep_for(std::chrono::microseconds(below(random, 40'000)));
    ::kill(child, SIGKILL);
    int status = 0;
    ::waitpid(child, &status, 0);
    CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL));
    FakeEngine fake = cache.start(12);
    crowd(fake, random);
    hits += fake.engine.stats().disk_hits;
  }
  CHECK(hits > 0);
}

}  // namespace
}  // namespace reasoning_core::test
