use pushmesh::kind::{Grouped, Preparable, Reduce, Repeated};
use pushmesh::{Call, Compression, Gathered, Group, Reduction, Result, Schedule};

use crate::calls::{Contents, maybe};
use crate::memory::{Cell, spelled};
use crate::words::{Command, listed};
use crate::{Driver, Object};

pub fn group(command: &Command<'_>, on: &Object) -> Result<Option<Group>> {
    let name = command.text("group_name").unwrap_or("");
    command.text("group").map(|_| on.worker().named_group(command.list("group"), name)).transpose()
}

fn recipe<'a, B>(command: &Command<'_>, call: Call<'a, Reduce<'a>, B>) -> Call<'a, Reduce<'a>, B> {
    use Reduction::{Max, Mean, Min, Product, Sum};
    let reductions =
        [("sum", Sum), ("mean", Mean), ("min", Min), ("max", Max), ("product", Product)];
    let schedules = [("auto", Schedule::Auto), ("ring", Schedule::Ring)];
    let compressions = [("float16", Compression::Float16), ("bfloat16", Compression::Bfloat16)];
    let call = maybe(call, command.choice("op", &reductions), Call::reduction);
    let call = maybe(call, command.choice("schedule", &schedules), Call::schedule);
    let call = maybe(call, command.choice("compression", &compressions), Call::compression);
    let call = maybe(call, command.value("prescale"), Call::prescale);
    maybe(call, command.value("postscale"), Call::postscale)
}

/// A call's way to its answer.
struct Route<'a> {
    driver: &'a Driver,
    command: &'a Command<'a>,
    group: Option<&'a Group>,
    cells: Vec<Cell>,
}

impl<'a> Route<'a> {
    fn submit<K, B: 'static>(
        self,
        call: Call<'a, K, B>,
        answer: impl Fn(&K::Output, Contents<'_>) -> String + 'static,
    ) -> Result<String>
    where
        K: Grouped + Preparable<B, Output: Repeated<Latest = K::Output> + 'static>,
    {
        let call = maybe(call, self.group, Call::group);
        self.driver.submit_or_prepare(self.command, call, self.cells, answer)
    }
}

impl Driver {
    pub fn collective(&self, command: &Command<'_>) -> Result<String> {
        let on = self.on(command);
        let (worker, group) = (on.worker(), group(command, &on)?);
        let (input, output) = (self.tensor(command, "in")?, self.tensor(command, "out")?);
        let (root, splits) = (command.value("root").unwrap_or(0), command.list("splits"));
        let short = command.switch("allow_short");
        let cells: Vec<_> = input.iter().chain(&output).cloned().collect();

        let written = cells.len().saturating_sub(1);
        let filled = move |(): &(), contents: Contents<'_>| format!("out={}", contents(written));
        let gathered = move |result: &Gathered, contents: Contents<'_>| match (
            result.tensor(),
            listed(result.rows()),
        ) {
            (_, rows) if rows.is_empty() => String::new(),
            (Some(made), rows) => format!("result={} rows={rows}", spelled(made)),
            (None, rows) => format!("{} rows={rows}", filled(&(), contents)),
        };
        let route = Route { driver: self, command, group: group.as_ref(), cells };

        match (command.verb, input.as_ref().map(Cell::lend), output.as_ref().map(Cell::lend)) {
            ("allreduce", Some(i), None) => {
                route.submit(recipe(command, worker.allreduce(i)), filled)
            }
            ("allreduce", Some(i), Some(o)) => {
                route.submit(recipe(command, worker.allreduce_into(i, o)), filled)
            }
            ("reduce", Some(i), None) => {
                route.submit(recipe(command, worker.reduce(i, root)), filled)
            }
            ("reduce", Some(i), Some(o)) => {
                route.submit(recipe(command, worker.reduce_into(i, o, root)), filled)
            }
            ("reduce_scatter", Some(i), Some(o)) => {
                route.submit(recipe(command, worker.reduce_scatter(i, o)), filled)
            }
            ("broadcast", Some(i), None) => route.submit(worker.broadcast(i, root), filled),
            ("scatter", Some(i), Some(o)) => route.submit(worker.scatter(i, o, root), filled),
            ("scatter", None, Some(o)) => route.submit(worker.scatter_from(o, root), filled),
            ("allgather", Some(i), None) => route.submit(worker.allgather(i), gathered),
            ("allgather", Some(i), Some(o)) => route.submit(worker.allgather_into(i, o), gathered),
            ("gather", Some(i), None) => route.submit(worker.gather(i, root), gathered),
            ("gather", Some(i), Some(o)) => route.submit(worker.gather_into(i, o, root), gathered),
            ("alltoall", Some(i), None) => {
                route.submit(worker.alltoall(i).splits(&splits), gathered)
            }
            ("alltoall", Some(i), Some(o)) => {
                route.submit(worker.alltoall_into(i, o).splits(&splits), gathered)
            }
            ("join", None, None) => {
                self.submit(command, maybe(worker.join(), route.group, Call::group), |it| {
                    format!("rank={}", it.last)
                })
            }
            ("regroup", None, None) => {
                let call = worker.regroup(command.value("min_workers").unwrap_or(0));
                self.submit(command, call, |it| {
                    format!("rank={} rows={}", it.senior, listed(&it.ranks))
                })
            }
            ("send", Some(i), None) => {
                route.submit(worker.send(i, command.value("to").unwrap()), |(), _| String::new())
            }
            ("recv", None, Some(o)) => {
                let call = match command.value("from") {
                    Some(source) => worker.recv(o, source),
                    None => worker.recv_any(o),
                };
                let call = if short { call.allow_short() } else { call };
                route.submit(call, move |it, contents| {
                    format!("{} rank={} rows={}", filled(&(), contents), it.source, it.rows)
                })
            }
            (verb, ..) => panic!("{verb} is no verb, or has the wrong tensors"),
        }
    }
}
