package io.pushmesh;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;

/**
 * Reads native arrays, and lays out the structs whose layout is frozen, as DLPack's is. Those are
 * written as little-endian words, which saves a JNI call for each member.
 */
final class Structs {
  /** Data, device, ndim and dtype, shape, strides, byte offset. */
  static final int TENSOR_WORDS = 6;

  /** Key, offset, size, stride, count. */
  static final int RANGE_WORDS = 5;

  private static final long[] NO_LONGS = {};
  private static final byte[] NO_BYTES = {};

  private Structs() {}

  static long[] longs(long address, long count) {
    long[] values = count == 0 ? NO_LONGS : new long[Math.toIntExact(count)];
    for (int i = 0; i < values.length; i++) {
      values[i] = Native.long_at(address, i);
    }
    return values;
  }

  static byte[] bytes(long address, long count) {
    return count == 0 ? NO_BYTES : Native.bytes_at(address, Math.toIntExact(count));
  }

  /** Returns the address of an array of {@code pushmesh_tensor}. */
  static long tensors(Scratch scratch, Tensor... tensors) {
    long[] words = new long[tensors.length * TENSOR_WORDS];
    for (int i = 0; i < tensors.length; i++) {
      Tensor tensor = tensors[i];
      words[i * TENSOR_WORDS] = tensor.address;
      words[i * TENSOR_WORDS + 1] = tensor.device().word();
      describe(scratch, tensor.layout, words, i * TENSOR_WORDS);
    }
    return scratch.longs(words);
  }

  /** Returns the address of an array of {@code pushmesh_range}. */
  static long ranges(Scratch scratch, Range[] ranges) {
    long[] words = new long[Math.multiplyExact(ranges.length, RANGE_WORDS)];
    int at = 0;
    for (Range range : ranges) {
      words[at++] = range.key();
      words[at++] = range.offset();
      words[at++] = range.size();
      words[at++] = range.stride();
      words[at++] = range.count();
    }
    return scratch.longs(words);
  }

  /** Has the library check a dtype and shape, and returns the size of such a tensor. */
  static long checkedBytes(Layout layout) {
    try (Scratch scratch = Scratch.take()) {
      long[] words = new long[TENSOR_WORDS];
      describe(scratch, layout, words, 0);
      return Native.tensor_bytes(scratch.longs(words));
    }
  }

  private static void describe(Scratch scratch, Layout layout, long[] words, int at) {
    words[at + 2] = (long) layout.dtype().word() << Integer.SIZE | layout.shape().length;
    words[at + 3] = scratch.longs(layout.shape());
    words[at + 4] = scratch.longs(layout.strides());
  }

  /** Reads the dtype and shape of {@code tensors[index]}, which the library made contiguous. */
  static Layout layout(long tensors, int index) {
    int at = index * TENSOR_WORDS;
    long word = Native.long_at(tensors, at + 2);
    long[] shape = longs(Native.long_at(tensors, at + 3), (int) word);
    return new Layout(DType.ofWord((int) (word >>> Integer.SIZE)), shape, null);
  }

  static long data(long tensors, int index) {
    int at = index * TENSOR_WORDS;
    return Native.long_at(tensors, at) + Native.long_at(tensors, at + 5);
  }

  static Device device(long tensors, int index) {
    return Device.ofWord(Native.long_at(tensors, index * TENSOR_WORDS + 1));
  }

  static List<Integer> ints(long address, int count) {
    ByteBuffer copy =
        ByteBuffer.wrap(bytes(address, count * Integer.BYTES)).order(ByteOrder.nativeOrder());
    return IntStream.range(0, count).mapToObj(i -> copy.getInt(i * Integer.BYTES)).toList();
  }

  /** Returns the rows of a {@code pushmesh_result} that lists ranks. */
  static List<Integer> ranks(long result) {
    long[] rows = longs(Native.result_rows_get(result), Native.result_row_count_get(result));
    return Arrays.stream(rows).mapToObj(Math::toIntExact).toList();
  }
}
