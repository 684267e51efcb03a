import io.pushmesh.Collectives;
import io.pushmesh.CudaStream;
import io.pushmesh.DType;
import io.pushmesh.Operation;
import io.pushmesh.Option;
import io.pushmesh.Prepared;
import io.pushmesh.Reduction;
import io.pushmesh.Tensor;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.function.BiConsumer;
import java.util.function.Supplier;

/** One line of input, and its answer. */
final class Command {
  final String verb;
  final Map<String, String> words = new HashMap<>();
  final Map<String, Object> objects;
  final StringBuilder answer = new StringBuilder("ok");

  /** An operation that is kept by name, and how to report its result. */
  record Pending<T>(Operation<T> operation, BiConsumer<Command, T> report) {}

  /** The same for a prepared operation, with the tensors that a start may fill. */
  record Repeated<T>(Prepared<T> operation, List<Operand> sources, BiConsumer<Command, T> report)
      implements AutoCloseable {
    @Override
    public void close() {
      operation.close();
    }
  }

  /** The latest tensors that were made for each key. */
  private final Map<String, List<Operand>> parsed = new HashMap<>();

  Command(String line, Map<String, Object> objects) {
    String[] parts = line.split(" ");
    verb = parts[0];
    for (String part : Arrays.asList(parts).subList(1, parts.length)) {
      String[] pair = part.split("=", 2);
      words.put(pair[0], pair[1]);
    }
    this.objects = objects;
  }

  Command say(String key, Object value) {
    answer.append(' ').append(key).append('=').append(value);
    return this;
  }

  <T> T on(Class<T> type) {
    return type.cast(objects.get(words.get("on")));
  }

  <T> T keep(T object) {
    objects.put(words.get("as"), object);
    return object;
  }

  /** Makes the blocking call, or keeps the asynchronous or prepared one if the command names it. */
  <T> void submit(
      Callable<T> call,
      Supplier<Operation<T>> start,
      Supplier<Prepared<T>> prepare,
      BiConsumer<Command, T> report)
      throws Exception {
    if (isOn("prepare")) {
      keep(new Repeated<>(prepare.get(), parsed.get(has("in") ? "in" : "push"), report));
    } else if (has("as")) {
      keep(new Pending<>(start.get(), report));
    } else {
      report.accept(this, call.call());
    }
  }

  boolean has(String key) {
    return words.containsKey(key);
  }

  boolean isOn(String key) {
    return "1".equals(words.get(key));
  }

  int integer(String key, int otherwise) {
    return has(key) ? Integer.parseInt(words.get(key)) : otherwise;
  }

  double real(String key) {
    return Double.parseDouble(words.get(key).replace("nan", "NaN").replace("inf", "Infinity"));
  }

  List<String> list(String key) {
    return Words.split(words.getOrDefault(key, ""), ",");
  }

  long[] longs(String key) {
    return Words.numbers(words.getOrDefault(key, ""), ",");
  }

  int[] ints(String key) {
    return list(key).stream().mapToInt(Integer::parseInt).toArray();
  }

  byte[] bytes(String key) {
    return Words.bytes(words.getOrDefault(key, "x"));
  }

  String text(String key) {
    return new String(bytes(key), StandardCharsets.UTF_8);
  }

  <E extends Enum<E>> E choice(String key, Class<E> type) {
    return Enum.valueOf(type, words.get(key).toUpperCase(Locale.ROOT));
  }

  Duration timeout() {
    return has("timeout")
        ? Duration.ofNanos(Math.round(real("timeout") * 1e9))
        : ChronoUnit.FOREVER.getDuration();
  }

  CudaStream stream() {
    return new CudaStream(Words.number(words.get("stream")), 0);
  }

  List<Operand> operands(String key) {
    List<Operand> operands =
        list(key).stream()
            .map(
                w ->
                    w.startsWith("@")
                        ? Operand.of((Tensor) objects.get(w.substring(1)))
                        : Operand.parse(w))
            .toList();
    parsed.put(key, operands);
    return operands;
  }

  /** Returns null if the key is absent, as does {@link #tensor}. */
  Operand operand(String key) {
    return has(key) ? operands(key).get(0) : null;
  }

  Tensor tensor(String key) {
    return has(key) ? operand(key).tensor() : null;
  }

  /** Returns the options that the words stand for, and {@code more}. */
  Option[] options(Option... more) {
    List<Option> options = new ArrayList<>(List.of(more));
    words.forEach(
        (key, value) ->
            options.addAll(
                switch (key) {
                  case "timeout" -> List.of(Option.timeout(timeout()));
                  case "name" -> List.of(Option.name(value));
                  case "priority" -> List.of(Option.priority(integer(key, 0)));
                  case "tag" -> List.of(Option.tag(Words.number(value)));
                  case "allow_short" -> isOn(key) ? List.of(Option.allowShort()) : List.of();
                  case "min_workers" -> List.of(Option.minWorkers(integer(key, 0)));
                  case "group" ->
                      List.of(on(Collectives.class).group(words.get("group_name"), ints(key)));
                  case "op" -> List.of(choice(key, Reduction.class));
                  case "prescale" -> List.of(Option.prescale(real(key)));
                  case "postscale" -> List.of(Option.postscale(real(key)));
                  case "schedule" -> value.equals("ring") ? List.of(Option.ring()) : List.of();
                  case "compression" -> List.of(Option.compression(DType.parse(value)));
                  case "splits" -> List.of(Option.splits(longs(key)));
                  case "stream" -> List.of(Option.after(stream()), Option.holding(stream()));
                  default -> List.of();
                }));
    return options.toArray(Option[]::new);
  }
}
