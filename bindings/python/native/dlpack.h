// The parts of DLPack 1.x that the binding uses. Distributions ship headers that predate them.
#ifndef PMPY_DLPACK_H
#define PMPY_DLPACK_H

#include <stdint.h>

#include "pushmesh/tensor.h"

#define PMPY_DLPACK_LEGACY "dltensor"
#define PMPY_DLPACK_VERSIONED "dltensor_versioned"
#define PMPY_DLPACK_EXCHANGE "dlpack_exchange_api"

enum { PMPY_DLPACK_MAJOR = 1, PMPY_DLPACK_MINOR = 1 };

enum { PMPY_DLPACK_READ_ONLY = 1, PMPY_DLPACK_COPIED = 2, PMPY_DLPACK_PADDED = 4 };

/// DLManagedTensor.
typedef struct PmpyDlpackLegacy {
  pushmesh_tensor tensor;
  void* context;
  void (*deleter)(struct PmpyDlpackLegacy*);
} PmpyDlpackLegacy;

/// DLManagedTensorVersioned.
typedef struct PmpyDlpackVersioned {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(struct PmpyDlpackVersioned*);
  uint64_t flags;
  pushmesh_tensor tensor;
} PmpyDlpackVersioned;

/// The start of DLPackExchangeAPI, by which a framework exports tensors without running Python.
typedef struct PmpyDlpackExchange {
  uint32_t major;
  uint32_t minor;
  const struct PmpyDlpackExchange* older;
  void (*allocate)(void);
  int (*export_tensor)(void* object, PmpyDlpackVersioned** tensor);
  void (*import_tensor)(void);
  int (*describe_tensor)(void* object, pushmesh_tensor* view);  ///< May be NULL.
} PmpyDlpackExchange;

#endif
