#include <opbridge/kernel.h>

namespace {

using opbridge::In;
using opbridge::Out;

template <class T>
void vadd(In<T, 1> a, In<T, 1> b, Out<T, 1> c) {
  for (int64_t i = 0; i < c.numel(); ++i) c[i] = a[i] + b[i];
}

}  // namespace

OPBRIDGE_EXPORT(vadd, "(a: T[...], b: T[...]) -> (c: T[...]) @broadcast @rowwise", float, double,
                opbridge::Half, opbridge::BFloat16);
