use super::field::{Field, Stated};
use crate::ffi::check;
use crate::{Dtype, Error, Result, sys};

/// What a step does with the sum of the values pushed for a row. The optimizers need `f32` or `f64`
/// and follow `torch.optim`, with sparse gradients if the table is keyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Update {
    /// No sum: the last value of the highest rank replaces the row.
    Assign = sys::PUSHMESH_UPDATE_ASSIGN,
    /// Adds it.
    Add = sys::PUSHMESH_UPDATE_ADD,
    /// SGD. Momentum also moves rows that the step leaves out.
    Sgd = sys::PUSHMESH_UPDATE_SGD,
    /// Adagrad.
    Adagrad = sys::PUSHMESH_UPDATE_ADAGRAD,
    /// Adam if the table is dense, SparseAdam if it is keyed.
    Adam = sys::PUSHMESH_UPDATE_ADAM,
}

/// How the pushes of different workers make steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Consistency {
    /// Each push is a step, taken on arrival.
    Async,
    /// The n-th pushes of all workers are added in rank order, and make one step.
    Sync,
    /// As `Async`, but a worker's n-th push ends only when all have made n less this many.
    Bounded(u32),
}

/// The first value of an element. It depends on the seed, key and column, and on nothing else.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Initializer {
    /// This value. It is the only one for integers.
    Constant(f64),
    /// Within `scale` of `mean`.
    Uniform { mean: f64, scale: f64 },
    /// Around `mean`, with the standard deviation `scale`.
    Normal { mean: f64, scale: f64 },
}

/// Declares a table. Start from [`Self::keyed`] or [`Self::dense`], and set what differs. Numbers
/// that the update rule has no use for are ignored.
///
/// A field that has its default value counts as omitted, unless it is [stated](Self::state). A
/// restored table takes its learning rate, and all that is omitted, from its snapshot.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Declaration {
    /// Elements in a row, or in all of a dense table.
    pub width: usize,
    /// Whether it has no keys.
    pub dense: bool,
    /// float32, float64, float16, bfloat16, int32 or int64.
    pub dtype: Dtype,
    /// What a step does.
    pub update: Update,
    /// How pushes make steps.
    pub consistency: Consistency,
    /// Whether a synchronous step divides its sum by its number of workers.
    pub mean: bool,
    /// The first values.
    pub initializer: Initializer,
    /// Of the initializer; by default [`Self::SEED_FROM_NAME`]. Tables that are given one seed start
    /// out alike.
    pub seed: u64,
    /// Optimizers: `lr`, until [`set_learning_rate`](super::Table::set_learning_rate) or a restore.
    pub learning_rate: f64,
    /// Optimizers. In a keyed table it acts on the pushed rows only.
    pub weight_decay: f64,
    /// Optimizers.
    pub maximize: bool,
    /// SGD.
    pub momentum: f64,
    /// SGD.
    pub dampening: f64,
    /// SGD.
    pub nesterov: bool,
    /// Adagrad: `lr_decay`.
    pub learning_rate_decay: f64,
    /// Adagrad: `initial_accumulator_value`.
    pub initial_accumulator: f64,
    /// Adam.
    pub betas: (f64, f64),
    /// Adam.
    pub amsgrad: bool,
    /// Adam: as in AdamW.
    pub decoupled_weight_decay: bool,
    /// Adagrad and Adam: `eps`.
    pub epsilon: f64,
    /// How many servers hold each row: 1, or 2 for a table that outlives the loss of one.
    pub copies: usize,
    stated: Stated,
}

const SIZE: u64 = size_of::<sys::pushmesh_table_options>() as u64;

impl Declaration {
    /// The default [`seed`](Self::seed), which stands for one that follows from the table's name.
    pub const SEED_FROM_NAME: u64 = 1 << 63;

    /// An asynchronous table with rows of `width` `f32` zeros under any 64-bit keys, and the
    /// defaults that `torch.optim` has for `update`.
    pub fn keyed(width: usize, update: Update) -> Self {
        let mut raw = sys::pushmesh_table_options { size: SIZE, ..Default::default() };
        // SAFETY: The struct has the size that it states.
        check(|error| unsafe { sys::pushmesh_table_defaults(update as i32, &raw mut raw, error) })
            .expect("the library knows every update rule");
        Self { width, stated: Stated::LAYOUT, ..Self::from_raw(&raw) }
    }

    /// As [`Self::keyed`], for a table of `len` elements in all.
    pub fn dense(len: usize, update: Update) -> Self {
        Self { dense: true, ..Self::keyed(len, update) }
    }

    /// Makes a field count even with its default value: a `weight_decay` of 0, say, for a table whose
    /// snapshot has another.
    pub fn state(&mut self, field: Field) -> &mut Self {
        self.stated.add(field);
        self
    }

    /// The result states all that `raw` has, so it would declare that very table.
    pub(super) fn from_raw(raw: &sys::pushmesh_table_options) -> Self {
        let has = |flag| raw.flags & flag != 0;
        let (mean, scale) = (raw.init_mean, raw.init_scale);
        let seeded = raw.initializer as u32 != sys::PUSHMESH_INIT_CONSTANT;
        let unused = if seeded { 0 } else { sys::PUSHMESH_FIELD_SEED };
        Self {
            width: raw.width as usize,
            dense: has(sys::PUSHMESH_TABLE_DENSE),
            dtype: Dtype::from_raw(raw.dtype),
            update: match raw.update as u32 {
                sys::PUSHMESH_UPDATE_ADD => Update::Add,
                sys::PUSHMESH_UPDATE_SGD => Update::Sgd,
                sys::PUSHMESH_UPDATE_ADAGRAD => Update::Adagrad,
                sys::PUSHMESH_UPDATE_ADAM => Update::Adam,
                _ => Update::Assign,
            },
            consistency: match raw.consistency as u32 {
                sys::PUSHMESH_CONSISTENCY_SYNC => Consistency::Sync,
                sys::PUSHMESH_CONSISTENCY_BOUNDED => Consistency::Bounded(raw.staleness as u32),
                _ => Consistency::Async,
            },
            mean: has(sys::PUSHMESH_TABLE_MEAN),
            initializer: match raw.initializer as u32 {
                sys::PUSHMESH_INIT_UNIFORM => Initializer::Uniform { mean, scale },
                sys::PUSHMESH_INIT_NORMAL => Initializer::Normal { mean, scale },
                _ => Initializer::Constant(mean),
            },
            seed: if seeded { raw.seed } else { Self::SEED_FROM_NAME },
            learning_rate: raw.learning_rate,
            weight_decay: raw.weight_decay,
            maximize: has(sys::PUSHMESH_TABLE_MAXIMIZE),
            momentum: raw.momentum,
            dampening: raw.dampening,
            nesterov: has(sys::PUSHMESH_TABLE_NESTEROV),
            learning_rate_decay: raw.learning_rate_decay,
            initial_accumulator: raw.initial_accumulator,
            betas: (raw.beta1, raw.beta2),
            amsgrad: has(sys::PUSHMESH_TABLE_AMSGRAD),
            decoupled_weight_decay: has(sys::PUSHMESH_TABLE_DECOUPLED),
            epsilon: raw.epsilon,
            copies: raw.copies.max(1) as usize,
            stated: Stated { fields: Stated::ALL.fields & !unused, ..Stated::ALL },
        }
    }

    /// A value such as `Bounded(0)` gives several of the C struct's fields, some with their defaults.
    fn all_stated(&self) -> Stated {
        let mut stated = self.stated;
        for (field, changed) in [
            (Field::Consistency, self.consistency != Consistency::Async),
            (Field::Initializer, self.initializer != Initializer::Constant(0.0)),
            (Field::Seed, self.seed != Self::SEED_FROM_NAME),
        ] {
            if changed {
                stated.add(field);
            }
        }
        stated
    }

    pub(super) fn to_raw(&self) -> Result<sys::pushmesh_table_options> {
        let flags = [
            (self.dense, sys::PUSHMESH_TABLE_DENSE),
            (self.mean, sys::PUSHMESH_TABLE_MEAN),
            (self.maximize, sys::PUSHMESH_TABLE_MAXIMIZE),
            (self.nesterov, sys::PUSHMESH_TABLE_NESTEROV),
            (self.amsgrad, sys::PUSHMESH_TABLE_AMSGRAD),
            (self.decoupled_weight_decay, sys::PUSHMESH_TABLE_DECOUPLED),
        ];
        let (consistency, staleness) = match self.consistency {
            Consistency::Async => (sys::PUSHMESH_CONSISTENCY_ASYNC, 0),
            Consistency::Sync => (sys::PUSHMESH_CONSISTENCY_SYNC, 0),
            Consistency::Bounded(steps) => (sys::PUSHMESH_CONSISTENCY_BOUNDED, steps),
        };
        let (initializer, init_mean, init_scale) = match self.initializer {
            Initializer::Constant(value) => (sys::PUSHMESH_INIT_CONSTANT, value, 1.0),
            Initializer::Uniform { mean, scale } => (sys::PUSHMESH_INIT_UNIFORM, mean, scale),
            Initializer::Normal { mean, scale } => (sys::PUSHMESH_INIT_NORMAL, mean, scale),
        };
        if self.copies == 0 {
            return Err(Error::invalid("a table cannot have 0 copies"));
        }
        let too_stale =
            |_| Error::invalid(format!("a staleness of {staleness} is beyond the limit"));
        let stated = self.all_stated();
        Ok(sys::pushmesh_table_options {
            size: SIZE,
            width: self.width as u64,
            dtype: self.dtype.to_raw(),
            flags: flags.iter().filter(|(set, _)| *set).map(|(_, flag)| flag).sum(),
            update: self.update as i32,
            consistency: consistency as i32,
            staleness: staleness.try_into().map_err(too_stale)?,
            initializer: initializer as i32,
            seed: if stated.fields & sys::PUSHMESH_FIELD_SEED == 0 { 0 } else { self.seed },
            init_mean,
            init_scale,
            learning_rate: self.learning_rate,
            weight_decay: self.weight_decay,
            momentum: self.momentum,
            dampening: self.dampening,
            learning_rate_decay: self.learning_rate_decay,
            initial_accumulator: self.initial_accumulator,
            beta1: self.betas.0,
            beta2: self.betas.1,
            epsilon: self.epsilon,
            stated: stated.fields,
            stated_flags: stated.flags,
            copies: self.copies as u64,
        })
    }
}
