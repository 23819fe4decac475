// Every kernel, for the instruction set whose namespace includes this file.
#include "vectors.h"
// The rest need the vectors.
#include "attention.h"
#include "dots.h"
#include "product.h"
