use crate::sys;

/// A field of a [`Declaration`](super::Declaration), for [`state`](super::Declaration::state).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Field {
    Dtype,
    Consistency,
    Mean,
    Initializer,
    Seed,
    WeightDecay,
    Maximize,
    Momentum,
    Dampening,
    Nesterov,
    LearningRateDecay,
    InitialAccumulator,
    Betas,
    Amsgrad,
    DecoupledWeightDecay,
    Epsilon,
    Copies,
}

/// The `stated` and `stated_flags` of a `pushmesh_table_options`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stated {
    pub fields: u32,
    pub flags: u32,
}

impl Stated {
    /// What a declaration's constructor is given.
    pub const LAYOUT: Self = Self {
        fields: sys::PUSHMESH_FIELD_WIDTH | sys::PUSHMESH_FIELD_UPDATE,
        flags: sys::PUSHMESH_TABLE_DENSE,
    };
    pub const ALL: Self = Self {
        fields: 2 * sys::PUSHMESH_FIELD_COPIES - 1,
        flags: 2 * sys::PUSHMESH_TABLE_DECOUPLED - 1,
    };

    pub fn add(&mut self, field: Field) {
        match field {
            Field::Dtype => self.fields |= sys::PUSHMESH_FIELD_DTYPE,
            Field::Consistency => {
                self.fields |= sys::PUSHMESH_FIELD_CONSISTENCY | sys::PUSHMESH_FIELD_STALENESS;
            }
            Field::Mean => self.flags |= sys::PUSHMESH_TABLE_MEAN,
            Field::Initializer => {
                self.fields |= sys::PUSHMESH_FIELD_INITIALIZER
                    | sys::PUSHMESH_FIELD_INIT_MEAN
                    | sys::PUSHMESH_FIELD_INIT_SCALE;
            }
            Field::Seed => self.fields |= sys::PUSHMESH_FIELD_SEED,
            Field::WeightDecay => self.fields |= sys::PUSHMESH_FIELD_WEIGHT_DECAY,
            Field::Maximize => self.flags |= sys::PUSHMESH_TABLE_MAXIMIZE,
            Field::Momentum => self.fields |= sys::PUSHMESH_FIELD_MOMENTUM,
            Field::Dampening => self.fields |= sys::PUSHMESH_FIELD_DAMPENING,
            Field::Nesterov => self.flags |= sys::PUSHMESH_TABLE_NESTEROV,
            Field::LearningRateDecay => self.fields |= sys::PUSHMESH_FIELD_LEARNING_RATE_DECAY,
            Field::InitialAccumulator => self.fields |= sys::PUSHMESH_FIELD_INITIAL_ACCUMULATOR,
            Field::Betas => self.fields |= sys::PUSHMESH_FIELD_BETA1 | sys::PUSHMESH_FIELD_BETA2,
            Field::Amsgrad => self.flags |= sys::PUSHMESH_TABLE_AMSGRAD,
            Field::DecoupledWeightDecay => self.flags |= sys::PUSHMESH_TABLE_DECOUPLED,
            Field::Epsilon => self.fields |= sys::PUSHMESH_FIELD_EPSILON,
            Field::Copies => self.fields |= sys::PUSHMESH_FIELD_COPIES,
        }
    }
}

/// Declarations are compared by their values alone.
impl PartialEq for Stated {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}
