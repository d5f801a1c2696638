// Every kernel. module.cc includes this once for each instruction set, inside a namespace that
// defines kVectorBytes and kRegisters, so these files have no guards and include nothing else.

#include "simd.h"
// Parts that the coders share.
#include "accuracy.h"
#include "qr.h"
#include "signals.h"
#include "support.h"
#include "whitener.h"
// What OMP and the lasso fall back on.
#include "refinement.h"
// One `run(task, queue)` each.
#include "bayes.h"
#include "ksvd.h"
#include "lasso.h"
#include "omp.h"
#include "sweep.h"
