// Included inside each instruction set's unnamed namespace, after it has defined kLanes.
typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

INLINE void store_halves(char* to, Bits value) {
  const Halves halves = __builtin_convertvector(value, Halves);
  __builtin_memcpy(to, &halves, sizeof halves);
}
