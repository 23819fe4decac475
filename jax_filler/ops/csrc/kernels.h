// Every kernel, for the instruction set whose namespace includes this file. The order matters.
#include "vectors.h"

#include "blocks.h"

#include "attention.h"
#include "dots.h"
#include "product.h"
#include "tall.h"
