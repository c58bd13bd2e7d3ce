// Times single kernels on random data, with the GPU's own clock.
#pragma once

#include "backend/cuda/device.h"
#include "gpu/attention_rig.h"
#include "timing.h"
#include "workloads.h"

namespace reasoning_core::bench {

class KernelTimer {
 public:
  KernelTimer(cuda::Gpu gpu, int repeats) : gpu_(std::move(gpu)), repeats_(repeats) {}

  double copy(std::size_t bytes) {
    const cuda::Stream stream;
    const cuda::DeviceMemory from(bytes);
    const cuda::DeviceMemory to(bytes);
    fill_with_noise(from.data(), bytes, stream, 1);
    return gpu_seconds(stream, [&] { copy_on_gpu(to.data(), from.data(), bytes, stream); });
  }

  // The products take the `copies` of the weights in turn, so that none is still in the cache.
  double matmul(const ModelSpec& spec, int rows, int outputs, int inputs, int copies) {
    const cuda::Stream stream;
    const std::size_t bytes = cuda::packed_bytes({cuda::kF16Format}, outputs, inputs);
    const cuda::DeviceMemory weights(bytes * copies);
    cuda::OperandBuffer in;
    cuda::BufferOf<float> out;
    rows = cuda::LaunchQueue::end_of_range(rows);
    in.reserve(rows, inputs, stream);
    out.reserve(rows, outputs, stream);
    fill_with_noise(weights.data(), weights.size(), stream, 1);
    fill_with_noise(in.rows().data, sizeof(cuda::Half) * rows * in.rows().stride, stream, 2);
    cuda::LaunchQueue queue(stream, gpu_);
    cuda::Launcher launcher({&queue});
    cuda::Products products(spec, gpu_, in.type, queue);
    const auto launch = [&] {
      queue.start(rows);
      for (int copy = 0; copy < copies; ++copy) {
        const cuda::PackedMatrix matrix{
            .data = weights.data() + copy * bytes,
            .outputs = outputs,
            .inputs = inputs,
            .panels = round_up(outputs, cuda::kMatrixPadding) / cuda::kPanelOutputs};
        products.run(in, rows, std::array{cuda::Products::PackedSegment{matrix, 0}},
                     {cuda::Epilogue::kStore, out.rows()});
      }
      launcher.submit();
    };
    return gpu_seconds(stream, launch) / copies;
  }

  // It goes through several layers, so that no page is still in the cache from the last time.
  double attention(ModelSpec spec, const Branches& tree) {
    constexpr int kLayers = 8;
    spec.layers.resize(std::min(spec.layer_count(), kLayers));
    const int slots = 1 + std::ranges::max(tree.pages, {}, &StepPage::slot).slot;
    AttentionRig rig(spec, gpu_, Precision::kAuto, slots, cuda::wave_bytes_for(gpu_));
    rig.plan(tree.pages, tree.rows);
    rig.fill_with_noise(count_of(tree.rows));
    const auto launch = [&] {
      // As in an engine, only a batch that decodes goes as a graph.
      const int rows = count_of(tree.rows);
      rig.queue.start(rows <= EngineOptions().max_batch ? rows : 0);
      for (int layer = 0; layer < spec.layer_count(); ++layer) rig.enqueue(layer);
      rig.launcher.submit();
    };
    return gpu_seconds(rig.stream, launch) / spec.layer_count();
  }

 private:
  // The first pass keeps the GPU busy while the timed one is being launched.
  template <class Launch>
  double gpu_seconds(const cuda::Stream& stream, const Launch& launch) const {
    const cuda::Event start;
    const cuda::Event end;
    return median_after_warming(repeats_, [&] {
      launch();
      start.record(stream);
      launch();
      end.record(stream);
      end.wait();
      return end.seconds_since(start);
    });
  }

  cuda::Gpu gpu_;
  int repeats_;
};

}  // namespace reasoning_core::bench
