// The pass over rows after a frozen layer's matrix product, where another library takes that.
#include "epilogue.h"
#include "parallel.h"

namespace fas::FAS_ISA {

void linear_epilogue(const Linear& l, i64 threads) {
  const i64 step = ceil_div(16384, l.outputs);
  with_any_storage(l.dtype, [&](auto* type) {
    using S = std::remove_pointer_t<decltype(type)>;
    parallel_for(ceil_div(l.rows, step), threads, [&](i64 task) {
      const i64 top = task * step;
      const Region region{top, lesser(step, l.rows - top), 0, l.outputs};
      if (!l.ranges)
        return finish_region<S, false>(l, region, static_cast<const S*>(l.product) + top * l.outputs, l.outputs);
      if constexpr (!std::is_same_v<S, double>)
        finish_region<S, true>(l, region, static_cast<const float*>(l.product) + top * l.outputs, l.outputs);
    });
  });
}

}  // namespace fas::FAS_ISA
