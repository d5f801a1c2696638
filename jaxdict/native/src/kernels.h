// Every kernel. module.cc includes this once for each instruction set, inside a namespace that
// defines kVectorBytes and kRegisters, so these files have no guards and include nothing else.
// A unit this large uses up GCC's budget for inlining, so calls that slow an inner loop are marked `always_inline`.

#include "simd.h"
// Parts that the coders share.
#include "rounding.h"
#include "qr.h"
#include "signals.h"
#include "support.h"
#include "whitener.h"
// Parts of the lasso's solver. OMP falls back on the last too.
#include "multiplier.h"
#include "active_set.h"
#include "widened.h"
#include "refinement.h"
// One `run(task, queue)` each.
#include "bayes.h"
#include "ksvd.h"
#include "lasso.h"
#include "omp.h"
#include "sweep.h"
