// Deliveries are the operations whose purpose is their effect on another node, such as a send or a
// table's push. Programs need not wait for them, so a node finishes them before it closes, and a
// failure that nobody has been told of is logged.
#ifndef PMPY_DELIVERY_H
#define PMPY_DELIVERY_H

#include "op.h"

/// Forgets an operation that is about to be freed, and runs no Python code. Returns whether it is a
/// delivery whose outcome nobody has been told.
bool pmpy_delivery_unlist(PmpyOp* op);

/// Logs the failure, if any, of a delivery that has ended. It keeps an exception that is set.
void pmpy_delivery_report(const PmpyOp* op);

#endif
