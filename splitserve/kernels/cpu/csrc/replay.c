// Repeats recorded calls of this library, so that Python's lock is not needed between them.
#include "simd.h"

typedef struct {
    void *function;
    // These are the integers and pointers among the arguments, in order, and then any double.
    i64 words[16];
    double number;
} Call;

// On x86-64 and AArch64, doubles travel apart from integers, and a function ignores arguments that
// it does not declare. This one type therefore fits every function that has at most one double.
typedef void (*AnyFunction)(i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64,
                            i64, i64, double);

EXPORT void replay(const Call *calls, i64 count) {
    for (const Call *call = calls; call < calls + count; call++) {
        const i64 *w = call->words;
        ((AnyFunction)call->function)(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9],
                                      w[10], w[11], w[12], w[13], w[14], w[15], call->number);
    }
}
