import io.pushmesh.DType;
import io.pushmesh.Option;
import io.pushmesh.Table;
import io.pushmesh.TableSpec;
import io.pushmesh.Worker;
import java.util.Locale;
import java.util.Map;

final class StoreVerbs {
  private StoreVerbs() {}

  static void addTo(Map<String, Driver.Verb> verbs) {
    verbs.put("open_table", StoreVerbs::open);
    verbs.put("table_push", c -> table(c).push(c.tensor("keys"), c.tensor("values"), limit(c)));
    verbs.put("table_assign", c -> table(c).assign(c.tensor("keys"), c.tensor("values"), limit(c)));
    verbs.put("table_pull", StoreVerbs::pull);
    verbs.put("table_push_pull", StoreVerbs::pushPull);
    verbs.put("set_learning_rate", c -> table(c).setLearningRate(c.real("learning_rate")));
    verbs.put("table_describe", StoreVerbs::describe);
    verbs.put("table_leave", c -> table(c).leave(limit(c)));
    verbs.put("table_query", StoreVerbs::query);
    verbs.put("drop_table", c -> c.on(Worker.class).dropTable(c.text("name"), limit(c)));
    verbs.put("save_tables", c -> c.on(Worker.class).saveTables(c.text("name"), limit(c)));
    verbs.put("restore_tables", c -> c.on(Worker.class).restoreTables(c.text("name"), limit(c)));
  }

  private static Table table(Command command) {
    return command.on(Table.class);
  }

  private static Option[] limit(Command command) {
    return command.has("timeout")
        ? new Option[] {Option.timeout(command.timeout())}
        : new Option[0];
  }

  private static void open(Command command) throws InterruptedException {
    TableSpec spec = command.has("update") ? declaration(command) : null;
    Table table = command.on(Worker.class).openTable(command.text("name"), spec, limit(command));
    command.keep(table);
    command.say("width", table.spec().width()).say("dtype", table.spec().dtype());
  }

  private static TableSpec declaration(Command command) {
    long width = command.integer("width", 0);
    TableSpec.Update update = command.choice("update", TableSpec.Update.class);
    TableSpec spec =
        command.isOn("dense") ? TableSpec.dense(width, update) : TableSpec.keyed(width, update);
    for (var word : command.words.entrySet()) {
      spec =
          switch (word.getKey()) {
            case "dtype" -> spec.with(DType.parse(word.getValue()));
            case "consistency" ->
                spec.with(command.choice("consistency", TableSpec.Consistency.class));
            case "initializer" ->
                spec.with(command.choice("initializer", TableSpec.Initializer.class));
            case "staleness" -> spec.withStaleness(command.integer("staleness", 0));
            case "copies" -> spec.withCopies(command.integer("copies", 0));
            case "seed" -> spec.withSeed(Words.number(word.getValue()));
            default -> spec;
          };
    }
    for (TableSpec.Parameter parameter : TableSpec.Parameter.values()) {
      String key = parameter.name().toLowerCase(Locale.ROOT);
      spec = command.has(key) ? spec.with(parameter, command.real(key)) : spec;
    }
    for (TableSpec.Flag flag : TableSpec.Flag.values()) {
      String key = flag.name().toLowerCase(Locale.ROOT);
      if (command.has(key)) {
        spec = command.isOn(key) ? spec.with(flag) : spec.without(flag);
      }
    }
    return spec;
  }

  private static void describe(Command command) {
    TableSpec spec = table(command).spec();
    command.say("seed", Long.toUnsignedString(spec.seed())).say("copies", spec.copies());
    command.say("maximize", spec.has(TableSpec.Flag.MAXIMIZE) ? 1 : 0);
    command.say("learning_rate", decimal(table(command).learningRate()));
    command.say("weight_decay", decimal(spec.get(TableSpec.Parameter.WEIGHT_DECAY)));
  }

  private static String decimal(double number) {
    return String.format(Locale.ROOT, "%.6f", number);
  }

  private static void pull(Command command) throws InterruptedException {
    Operand out = command.operand("out");
    table(command).pull(command.tensor("keys"), out.tensor(), limit(command));
    command.say("out", out.contents());
  }

  private static void pushPull(Command c) throws InterruptedException {
    Operand out = c.operand("out");
    table(c)
        .pushPull(
            c.tensor("keys"), c.tensor("values"), c.tensor("pull_keys"), out.tensor(), limit(c));
    c.say("out", out.contents());
  }

  private static void query(Command command) throws InterruptedException {
    Table.Stats stats = table(command).stats(limit(command));
    command.say("rows", stats.rows()).say("step", stats.step()).say("copies", stats.copies());
    command.say("server_rows", Words.listed(stats.serverRows(), rows -> rows));
  }
}
