// The kernels as XLA custom calls. Each checks its buffers' sizes against one another.
//
// A compilation cache does not know this library's contents: when a signature changes, raise the
// version in the handlers' names here and in ../library.py.

#include <cstdint>
#include <cstring>
#include <initializer_list>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "dispatch.h"
#include "parallel.h"
#include "xla/ffi/api/ffi.h"

namespace jax_filler {
namespace {

using Ids = ffi::BufferR1<ffi::S32>;
using Table = ffi::BufferR2<ffi::F32>;
using Features = ffi::AnyBuffer;

template <class Buffer>
int64_t Size(const Buffer& buffer, int axis = 0) {
  return buffer.dimensions()[axis];
}

template <class Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto actual = buffer.dimensions();
  return std::equal(actual.begin(), actual.end(), shape.begin(), shape.end()) &&
         buffer.element_count() > 0;
}

bool AreFeatures(const Features& a, const Features& b) {
  return (a.element_type() == ffi::F32 || a.element_type() == ffi::BF16) &&
         a.element_type() == b.element_type() && a.dimensions().size() == 3 &&
         b.dimensions().size() == 3 && a.element_count() > 0 &&
         HasShape(b, {Size(b), Size(a, 1), Size(a, 2)});
}

bool FitScores(const Ids& indptr, const Table& by_row, const Table& by_col) {
  return HasShape(by_row, {Size(indptr) - 1, Size(by_row, 1)}) &&
         HasShape(by_col, {Size(by_col), Size(by_row, 1)});
}

ffi::Future Mismatch() {
  return Finished(ffi::Error::InvalidArgument("a sparse kernel's operands do not fit together"));
}

Pattern PatternOf(const Ids& indptr, const Ids& cols, int64_t n_cols,
                  const int32_t* order = nullptr) {
  return {indptr.typed_data(), cols.typed_data(), order, Size(indptr) - 1, n_cols, Size(cols)};
}

// Faulting in a fresh result 4 KiB at a time can take as long as computing it.
template <class Buffer>
void PreferHugePages([[maybe_unused]] const Buffer& buffer) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (buffer.size_bytes() < 4 * kHugePage) return;
  const auto start = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  const uintptr_t begin = (start + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (start + buffer.size_bytes()) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void ZeroPadding(const Pattern& pattern, Table& table) {
  float* data = table.typed_data();
  std::fill(data + pattern.Start(pattern.n_rows) * Size(table, 1), data + table.element_count(), 0);
}

template <class Problem>
ffi::Future OverRows(ffi::ThreadPool& pool, int lanes, int64_t cycles_each, const Problem& p) {
  const int64_t count = p.pattern.Start(p.pattern.n_rows) + 2 * p.pattern.n_rows;
  return InParallel(pool, count * cycles_each, [lanes, p](int64_t part, int64_t parts) {
    Dispatch(lanes, p, FirstRow(p.pattern, part, parts), FirstRow(p.pattern, part + 1, parts));
  });
}

template <class T>
ffi::Future Multiply(ffi::ThreadPool& pool, int lanes, const Pattern& pattern, const Table& values,
                     const Features& x, const Features& out) {
  const Product<T> p = {pattern,    values.typed_data(), x.reinterpret_data<T>(),
                        out.reinterpret_data<T>(), Size(x, 1), Size(x, 2)};
  return OverRows(pool, lanes, 4 + p.heads * (1 + p.width / 8), p);
}

// An empty `order` means that the values are in the entries' own order.
ffi::Future Spmm(ffi::ThreadPool pool, int32_t lanes, Ids indptr, Ids cols, Ids order, Table values,
                 Features x, ffi::Result<Features> out) {
  if (!AreFeatures(x, *out) || Size(indptr) != Size(*out) + 1 ||
      !HasShape(values, {Size(cols), Size(x, 1)}) || (Size(order) && Size(order) != Size(cols))) {
    return Mismatch();
  }
  PreferHugePages(*out);
  const Pattern pattern =
      PatternOf(indptr, cols, Size(x), Size(order) ? order.typed_data() : nullptr);
  const auto multiply = x.element_type() == ffi::F32 ? Multiply<float> : Multiply<Bf16>;
  return multiply(pool, lanes, pattern, values, x, *out);
}

template <class T>
ffi::Future TakeDots(ffi::ThreadPool& pool, int lanes, const Pattern& pattern, const Ids& rows,
                     const Features& a, const Features& b, const Table& out) {
  const Dots<T> p = {rows.typed_data(), pattern.cols, a.reinterpret_data<T>(),
                     b.reinterpret_data<T>(), out.typed_data(), Size(a), Size(b),
                     Size(a, 1), Size(a, 2)};
  const int64_t count = pattern.Start(pattern.n_rows);
  return InParallel(pool, count * (4 + p.heads * (2 + p.width / 8)),
                    [lanes, p, count](int64_t part, int64_t parts) {
                      Dispatch(lanes, p, count * part / parts, count * (part + 1) / parts);
                    });
}

ffi::Future Sddmm(ffi::ThreadPool pool, int32_t lanes, Ids indptr, Ids rows, Ids cols, Features a,
                  Features b, ffi::Result<Table> out) {
  if (!AreFeatures(a, b) || Size(indptr) != Size(a) + 1 || Size(rows) != Size(cols) ||
      !HasShape(*out, {Size(cols), Size(a, 1)})) {
    return Mismatch();
  }
  const Pattern pattern = PatternOf(indptr, cols, Size(b));
  PreferHugePages(*out);
  ZeroPadding(pattern, *out);
  const auto take_dots = a.element_type() == ffi::F32 ? TakeDots<float> : TakeDots<Bf16>;
  return take_dots(pool, lanes, pattern, rows, a, b, *out);
}

ffi::Future Attend(ffi::ThreadPool pool, int32_t lanes, float slope, Ids indptr, Ids cols,
                   Table weights, Table by_row, Table by_col, ffi::Result<Table> alpha) {
  const int64_t nnz = Size(cols), heads = Size(by_row, 1);
  const bool per_head = !HasShape(weights, {nnz, 1});
  if (!FitScores(indptr, by_row, by_col) || !HasShape(*alpha, {nnz, heads}) ||
      (per_head && !HasShape(weights, {nnz, heads}))) {
    return Mismatch();
  }
  const Attention p = {PatternOf(indptr, cols, Size(by_col)),
                       {by_row.typed_data(), by_col.typed_data(), heads, slope},
                       weights.typed_data(), per_head, alpha->typed_data()};
  PreferHugePages(*alpha);
  ZeroPadding(p.pattern, *alpha);
  return OverRows(pool, lanes, 24 * ((heads + 7) / 8), p);
}

ffi::Future AttendBackward(ffi::ThreadPool pool, int32_t lanes, float slope, Ids indptr, Ids cols,
                           Table alpha, Table by_row, Table by_col, Table d_alpha,
                           ffi::Result<Table> d_entries, ffi::Result<Table> d_rows) {
  const int64_t nnz = Size(cols), heads = Size(by_row, 1);
  if (!FitScores(indptr, by_row, by_col) || !FitScores(indptr, *d_rows, by_col) ||
      !HasShape(alpha, {nnz, heads}) || !HasShape(d_alpha, {nnz, heads}) ||
      !HasShape(*d_entries, {nnz, heads})) {
    return Mismatch();
  }
  const AttentionGradient p = {PatternOf(indptr, cols, Size(by_col)),
                               {by_row.typed_data(), by_col.typed_data(), heads, slope},
                               alpha.typed_data(), d_alpha.typed_data(),
                               d_entries->typed_data(), d_rows->typed_data()};
  PreferHugePages(*d_entries);
  ZeroPadding(p.pattern, *d_entries);
  return OverRows(pool, lanes, 12 * ((heads + 7) / 8), p);
}

ffi::Future SumRows(ffi::ThreadPool pool, int32_t lanes, Ids indptr, Ids order, Table values,
                    ffi::Result<Table> out) {
  const int64_t heads = Size(values, 1);
  if (!HasShape(values, {Size(order), heads}) || !HasShape(*out, {Size(indptr) - 1, heads})) {
    return Mismatch();
  }
  const Pattern pattern = {indptr.typed_data(), nullptr, order.typed_data(), Size(*out), 1,
                           Size(order)};
  return OverRows(pool, lanes, 5 * ((heads + 7) / 8),
                  RowSums{pattern, values.typed_data(), out->typed_data(), heads});
}

// A counting sort by column, for an index that stores no transpose. It costs less than the scatter
// that it replaces, which could not be shared among threads.
ffi::Future Transpose(Ids indptr, Ids cols, ffi::Result<Ids> col_indptr, ffi::Result<Ids> rows,
                      ffi::Result<Ids> order) {
  const int64_t nnz = Size(cols), n_cols = Size(*col_indptr) - 1;
  if (Size(indptr) < 1 || n_cols < 1 || Size(*rows) != nnz || Size(*order) != nnz) {
    return Mismatch();
  }
  const Pattern pattern = PatternOf(indptr, cols, n_cols);
  const int64_t count = pattern.Start(pattern.n_rows);
  int32_t *starts = col_indptr->typed_data(), *row_of = rows->typed_data();
  int32_t* position_of = order->typed_data();
  std::fill(starts, starts + n_cols + 1, 0);
  std::fill(row_of + count, row_of + nnz, 0);
  std::fill(position_of + count, position_of + nnz, 0);

  // Each column's end, which moves down to its start as the column fills from the back.
  for (int64_t entry = 0; entry < count; ++entry) ++starts[pattern.Col(entry)];
  for (int64_t col = 0; col < n_cols; ++col) starts[col + 1] += starts[col];
  int64_t row = pattern.n_rows - 1;
  for (int64_t entry = count - 1; entry >= 0; --entry) {
    while (row > 0 && pattern.indptr[row] > entry) --row;
    const int32_t slot = --starts[pattern.Col(entry)];
    row_of[slot] = row;
    position_of[slot] = entry;
  }
  return Finished();
}

ffi::Future MultiplyTall(ffi::ThreadPool pool, int32_t lanes, Table x, Table kernel,
                         ffi::Result<Table> out) {
  const int64_t rows = Size(x), depth = Size(x, 1), width = Size(kernel, 1);
  if (!HasShape(kernel, {depth, width}) || !HasShape(*out, {rows, width})) return Mismatch();
  PreferHugePages(*out);
  const TallProduct p = {x.typed_data(), kernel.typed_data(), out->typed_data(), depth, width};
  // Each part copies the kernel, which takes as long as multiplying some tens of rows.
  constexpr int64_t kRowsPerPart = 256;
  return InParallel(pool, rows * (depth + 8) * (width + 8) / 16, rows / kRowsPerPart + 1,
                    [lanes, p, rows](int64_t part, int64_t parts) {
                      Dispatch(lanes, p, rows * part / parts, rows * (part + 1) / parts);
                    });
}

// One sum for each of the equal groups of rows that `out` has room for. The caller adds them, so
// the rounding does not depend on the number of threads.
ffi::Future MultiplyTransposed(ffi::ThreadPool pool, int32_t lanes, Table x, Table y,
                               ffi::Result<ffi::BufferR3<ffi::F32>> out) {
  const int64_t rows = Size(x), depth = Size(x, 1), width = Size(y, 1), groups = Size(*out);
  const int64_t stride = (width + 15) / 16 * 16;
  if (!HasShape(y, {rows, width}) || !HasShape(*out, {groups, depth, stride})) return Mismatch();
  const TransposedProduct p = {x.typed_data(), y.typed_data(), out->typed_data(),
                               depth,          width,          stride};
  return InParallel(pool, rows * (depth + 8) * (width + 8) / 16, groups,
                    [lanes, p, rows, groups](int64_t part, int64_t parts) {
                      for (int64_t group = part; group < groups; group += parts) {
                        TransposedProduct own = p;
                        own.out += group * p.depth * p.stride;
                        Dispatch(lanes, own, rows * group / groups, rows * (group + 1) / groups);
                      }
                    });
}

// Its result is its argument, in place. XLA cannot see that, and so has to store the array.
ffi::Error KeepStored(ffi::AnyBuffer, ffi::Result<ffi::AnyBuffer>) { return ffi::Error::Success(); }

auto Threaded() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attr<int32_t>("lanes"); }

}  // namespace

#pragma GCC visibility push(default)

extern "C" int jax_filler_lanes_v1() { return WidestLanes(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_filler_spmm_v1, Spmm,
    Threaded().Arg<Ids>().Arg<Ids>().Arg<Ids>().Arg<Table>().Arg<Features>().Ret<Features>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_filler_sddmm_v1, Sddmm,
    Threaded().Arg<Ids>().Arg<Ids>().Arg<Ids>().Arg<Features>().Arg<Features>().Ret<Table>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_filler_attention_v1, Attend,
    Threaded().Attr<float>("slope").Arg<Ids>().Arg<Ids>()
        .Arg<Table>().Arg<Table>().Arg<Table>().Ret<Table>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_filler_attention_gradient_v1, AttendBackward,
    Threaded().Attr<float>("slope").Arg<Ids>().Arg<Ids>()
        .Arg<Table>().Arg<Table>().Arg<Table>().Arg<Table>().Ret<Table>().Ret<Table>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_filler_row_sums_v1, SumRows,
    Threaded().Arg<Ids>().Arg<Ids>().Arg<Table>().Ret<Table>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_filler_transpose_v1, Transpose,
    ffi::Ffi::Bind().Arg<Ids>().Arg<Ids>().Ret<Ids>().Ret<Ids>().Ret<Ids>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_filler_tall_product_v1, MultiplyTall,
                              Threaded().Arg<Table>().Arg<Table>().Ret<Table>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jax_filler_transposed_product_v1, MultiplyTransposed,
    Threaded().Arg<Table>().Arg<Table>().Ret<ffi::BufferR3<ffi::F32>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_filler_store_v1, KeepStored,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

#pragma GCC visibility pop

}  // namespace jax_filler
