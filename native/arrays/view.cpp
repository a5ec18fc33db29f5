#include "arrays/view.hpp"

#include "arrays/transpose.hpp"

namespace rankmesh {
namespace {

// Rows of runs, which lie back to back in the flat buffer.
struct Grid {
  char* data;
  i64 rows, row_stride, columns, column_stride, run;
};

// `kRun` is the run's size where that is a single move instruction, and otherwise 0.
template <bool writing, i64 kRun>
void move_grid(const Grid grid, char* flat, Store store) {
  const i64 run = kRun ? kRun : grid.run;
  const auto move = [&](i64 row, i64 column) {
    char* strided = grid.data + row * grid.row_stride + column * grid.column_stride;
    char* packed = flat + (row * grid.columns + column) * run;
    char *to = writing ? strided : packed, *from = writing ? packed : strided;
    if constexpr (kRun != 0) {
      std::memcpy(to, from, kRun);
    } else {
      copy_bytes(to, from, run, store);
    }
  };
  // Where each column is contiguous, whole squares go through registers.
  if constexpr (kRun == 2 || kRun == 4 || kRun == 8) {
    using Square =
        Transposer<std::conditional_t<kRun == 2, u16, std::conditional_t<kRun == 4, u32, u64>>>;
    constexpr i64 kSide = Square::kSide;
    if (grid.row_stride == kRun && grid.rows >= kSide && grid.columns >= kSide) {
      const i64 flat_stride = grid.columns * kRun;
      // The last squares overlap their neighbours, which copies some elements twice.
      for (i64 band = 0; band < grid.rows; band += 4 * kSide) {
        for (i64 left = 0; left < grid.columns; left += kSide) {
          for (i64 top = band; top < std::min(band + 4 * kSide, grid.rows); top += kSide) {
            const i64 row = std::min(top, grid.rows - kSide),
                      column = std::min(left, grid.columns - kSide);
            char* strided = grid.data + row * kRun + column * grid.column_stride;
            char* packed = flat + row * flat_stride + column * kRun;
            writing ? Square::move(strided, grid.column_stride, packed, flat_stride)
                    : Square::move(packed, flat_stride, strided, grid.column_stride);
          }
        }
      }
      return;
    }
  }
  // Any other transposed grid goes tile by tile, so that each cache line is fetched once. Tiles are
  // narrow because a power-of-two stride puts a whole column into one cache set.
  const bool transposed = grid.rows > 1 && std::abs(grid.row_stride) < std::abs(grid.column_stride);
  const i64 tile_rows = transposed ? 64 : grid.rows, tile_columns = transposed ? 8 : grid.columns;
  for (i64 top = 0; top < grid.rows; top += tile_rows) {
    const i64 bottom = std::min(top + tile_rows, grid.rows);
    for (i64 left = 0; left < grid.columns; left += tile_columns) {
      const i64 right = std::min(left + tile_columns, grid.columns);
      for (i64 row = top; row < bottom; ++row) {
        for (i64 column = left; column < right; ++column) move(row, column);
      }
    }
  }
}

template <bool writing>
void move_grid(const Grid& grid, char* flat, Store store) {
  switch (grid.run) {
    case 1:
      return move_grid<writing, 1>(grid, flat, store);
    case 2:
      return move_grid<writing, 2>(grid, flat, store);
    case 4:
      return move_grid<writing, 4>(grid, flat, store);
    case 8:
      return move_grid<writing, 8>(grid, flat, store);
    case 16:
      return move_grid<writing, 16>(grid, flat, store);
    default:
      return move_grid<writing, 0>(grid, flat, store);
  }
}

}  // namespace

bool View::operator==(const View& other) const {
  return data_ == other.data_ && run_ == other.run_ && ndim_ == other.ndim_ &&
         std::equal(shape_, shape_ + ndim_, other.shape_) &&
         std::equal(strides_, strides_ + ndim_, other.strides_);
}

template <bool writing>
void View::walk(i64 offset, i64 bytes, char* flat, Store store) const {
  while (bytes > 0) {
    Grid grid{data_ + offset % run_, 1, 0, 1, strides_[0], run_};
    i64 index[2] = {};
    i64 rest = offset / run_;
    for (int axis = 0; axis < ndim_; rest /= shape_[axis++]) {
      grid.data += rest % shape_[axis] * strides_[axis];
      if (axis < 2) index[axis] = rest % shape_[axis];
    }
    const i64 runs = bytes / run_;
    if (offset % run_ != 0 || runs == 0) {
      grid.run = std::min(run_ - offset % run_, bytes);
    } else if (ndim_ == 1 || index[0] != 0 || runs < shape_[0]) {
      grid.columns = std::min(shape_[0] - index[0], runs);
    } else {
      grid.columns = shape_[0];
      grid.rows = std::min(shape_[1] - index[1], runs / shape_[0]);
      grid.row_stride = strides_[1];
    }
    move_grid<writing>(grid, flat, store);
    const i64 moved = grid.rows * grid.columns * grid.run;
    offset += moved;
    flat += moved;
    bytes -= moved;
  }
}

template void View::walk<false>(i64, i64, char*, Store) const;
template void View::walk<true>(i64, i64, char*, Store) const;

void View::write(i64 offset, i64 bytes, const View& from, Store store) const {
  if (*this == from) return;
  if (from.contiguous()) return write(offset, bytes, from.data_ + offset, store);
  if (contiguous()) return from.read(offset, bytes, data_ + offset, store);
  constexpr i64 kBounce = 16 * kKiB;
  char bounce[kBounce];
  for (const i64 end = offset + bytes; offset < end; offset += kBounce) {
    const i64 part = std::min(kBounce, end - offset);
    from.read(offset, part, bounce);
    write(offset, part, bounce, store);
  }
}

}  // namespace rankmesh
