use pushmesh::Result;
use pushmesh::store::{
    Consistency, Declaration, Field, Initializer, Keys, Stats, Table, Update, Whole,
};

use crate::calls::timed;
use crate::memory::Cell;
use crate::words::{Command, listed};
use crate::{Driver, Object};

fn declaration(command: &Command<'_>) -> Result<Option<Declaration>> {
    use Update::{Adagrad, Adam, Add, Assign, Sgd};
    let updates =
        [("assign", Assign), ("add", Add), ("sgd", Sgd), ("adagrad", Adagrad), ("adam", Adam)];
    let Some(update) = command.choice("update", &updates) else { return Ok(None) };
    let mut it = Declaration::keyed(command.value("width").unwrap_or(0), update);
    it.dtype = command.text("dtype").map_or(Ok(it.dtype), str::parse)?;
    it.seed = command.value("seed").unwrap_or(it.seed);
    it.copies = command.value("copies").unwrap_or(it.copies);
    let bounded = Consistency::Bounded(command.value("staleness").unwrap_or(0));
    let kinds = [("async", Consistency::Async), ("sync", Consistency::Sync), ("bounded", bounded)];
    it.consistency = command.choice("consistency", &kinds).unwrap_or(it.consistency);
    let mean = command.value("init_mean").unwrap_or(0.0);
    let scale = command.value("init_scale").unwrap_or(1.0);
    it.initializer = match command.text("initializer") {
        Some("uniform") => Initializer::Uniform { mean, scale },
        Some("normal") => Initializer::Normal { mean, scale },
        _ => Initializer::Constant(mean),
    };
    for (key, number) in [
        ("learning_rate", &mut it.learning_rate),
        ("weight_decay", &mut it.weight_decay),
        ("momentum", &mut it.momentum),
        ("dampening", &mut it.dampening),
        ("learning_rate_decay", &mut it.learning_rate_decay),
        ("initial_accumulator", &mut it.initial_accumulator),
        ("beta1", &mut it.betas.0),
        ("beta2", &mut it.betas.1),
        ("epsilon", &mut it.epsilon),
    ] {
        *number = command.value(key).unwrap_or(*number);
    }
    [it.dense, it.mean, it.maximize, it.nesterov, it.amsgrad, it.decoupled_weight_decay] =
        ["dense", "mean", "maximize", "nesterov", "amsgrad", "decoupled"]
            .map(|key| command.switch(key));
    for (key, field) in [
        ("dtype", Field::Dtype),
        ("consistency", Field::Consistency),
        ("mean", Field::Mean),
        ("initializer", Field::Initializer),
        ("init_mean", Field::Initializer),
        ("weight_decay", Field::WeightDecay),
        ("maximize", Field::Maximize),
        ("momentum", Field::Momentum),
        ("dampening", Field::Dampening),
        ("nesterov", Field::Nesterov),
        ("learning_rate_decay", Field::LearningRateDecay),
        ("initial_accumulator", Field::InitialAccumulator),
        ("beta1", Field::Betas),
        ("amsgrad", Field::Amsgrad),
        ("decoupled", Field::DecoupledWeightDecay),
        ("epsilon", Field::Epsilon),
        ("copies", Field::Copies),
    ] {
        if command.text(key).is_some() {
            it.state(field);
        }
    }
    Ok(Some(it))
}

impl Driver {
    pub fn tables(&self, command: &Command<'_>) -> Result<String> {
        let (on, name) = (self.on(command), command.string("name"));
        match command.verb {
            "drop_table" => timed(command, on.worker().drop_table(&name)).run()?,
            "save_tables" => timed(command, on.worker().save_tables(&name)).run()?,
            "restore_tables" => timed(command, on.worker().restore_tables(&name)).run()?,
            _ => {
                let declaration = declaration(command)?;
                let call = match &declaration {
                    Some(declaration) => on.worker().declare_table(&name, declaration),
                    None => on.worker().open_table(&name),
                };
                let table = timed(command, call).run()?;
                let Declaration { width, dtype, .. } = table.declaration();
                self.keep(command, Object::Table(table));
                return Ok(format!("width={width} dtype={dtype}"));
            }
        }
        Ok(String::new())
    }

    pub fn table(&self, command: &Command<'_>) -> Result<String> {
        let Object::Table(table) = &*self.on(command) else { panic!("that is no table") };
        match command.verb {
            "set_learning_rate" => {
                table.set_learning_rate(command.value("learning_rate").unwrap())?
            }
            "table_describe" => {
                let Declaration { seed, maximize, weight_decay, copies, .. } = table.declaration();
                let (maximize, rate) = (u8::from(maximize), table.learning_rate());
                let numbers = format!("learning_rate={rate:.6} weight_decay={weight_decay:.6}");
                return Ok(format!("seed={seed} maximize={maximize} copies={copies} {numbers}"));
            }
            "table_leave" => timed(command, table.leave()).run()?,
            "table_query" => {
                let Stats { rows, step, server_rows, copies, .. } =
                    timed(command, table.stats()).run()?;
                let shares = listed(server_rows);
                return Ok(format!("rows={rows} step={step} server_rows={shares} copies={copies}"));
            }
            _ => {
                let keys = self.tensor(command, "keys")?.as_ref().map(Cell::lend);
                return match (keys, self.tensor(command, "pull_keys")?.as_ref().map(Cell::lend)) {
                    (Some(keys), Some(next)) => self.access(command, table, keys, next),
                    (Some(keys), None) => self.access(command, table, &keys, &keys),
                    (None, _) => self.access(command, table, Whole, Whole),
                };
            }
        }
        Ok(String::new())
    }

    fn access(
        &self,
        command: &Command<'_>,
        table: &Table,
        keys: impl Keys,
        pull_keys: impl Keys,
    ) -> Result<String> {
        let (values, output) = (self.tensor(command, "values")?, self.tensor(command, "out")?);
        match (command.verb, values.as_ref().map(Cell::lend), output.as_ref().map(Cell::lend)) {
            ("table_push", Some(values), None) => timed(command, table.push(keys, values)).run(),
            ("table_assign", Some(values), None) => {
                timed(command, table.assign(keys, values)).run()
            }
            ("table_pull", None, Some(output)) => timed(command, table.pull(keys, output)).run(),
            ("table_push_pull", Some(values), Some(output)) => {
                timed(command, table.push_pull(keys, values, pull_keys, output)).run()
            }
            (verb, ..) => panic!("{verb} is no verb, or has the wrong tensors"),
        }?;
        Ok(output.map_or(String::new(), |output| format!("out={}", output.report())))
    }
}
