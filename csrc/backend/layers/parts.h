// The interfaces of a layer's two parts. Each reads Workspace::normed, and adds its output, times
// a multiplier, to a buffer, which is usually the residual stream.
#pragma once

namespace reasoning_core {

// A mixer is the part that looks at earlier positions. It works in two phases, because in the last
// layer every row has something to cache, but only some rows' outputs are wanted.
template <class D>
class Mixer {
 public:
  virtual ~Mixer() = default;
  // Stores in the pages what later positions will need from these rows, which are all the step's.
  virtual void write_cache(int rows) = 0;
  // Adds the output for the first `rows` of them.
  virtual void add_output(int rows, float multiplier, typename D::Buffer& out) = 0;
};

// A feed-forward network works on each position alone.
template <class D>
class FeedForward {
 public:
  virtual ~FeedForward() = default;
  virtual void add_output(int rows, float multiplier, typename D::Buffer& out) = 0;
};

}  // namespace reasoning_core
