//! A desired state travels in two parts, and each only when it has changed: the limits, which change often,
//! and the rest, which changes with the node's jobs and with admins' commands.

use std::hash::{BuildHasher, RandomState};
use std::mem;

use libpower::allocation::Cause;
use libpower::protocol::sync::{DesiredState, Generation};
use libpower::units::Watts;
use serde::{Deserialize, Serialize};

use super::ChannelError;

/// Each part is JSON. The default says that nothing has changed.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PackedAnswer {
    limits: Option<String>,
    rest: Option<String>,
}

impl PackedAnswer {
    /// Whether the node already has all of it.
    pub fn is_empty(&self) -> bool {
        *self == PackedAnswer::default()
    }
}

/// A grant's limit, idle limit and cause.
type Level = (Watts, Option<Watts>, Cause);

#[derive(Default, Serialize, Deserialize)]
struct Limits {
    generation: Generation,
    is_beneath_excess: bool,
    /// Each with the number of grants in a row that have it.
    levels: Vec<(Level, usize)>,
}

impl Limits {
    fn take_from(desired: &mut DesiredState) -> Limits {
        let mut levels: Vec<(Level, usize)> = Vec::new();
        for grant in &mut desired.grants {
            let level = (
                mem::take(&mut grant.limit),
                grant.idle_limit.take(),
                mem::replace(&mut grant.cause, Cause::Idle),
            );
            match levels.last_mut() {
                Some((last, count)) if *last == level => *count += 1,
                _ => levels.push((level, 1)),
            }
        }
        Limits {
            generation: mem::take(&mut desired.generation),
            is_beneath_excess: mem::take(&mut desired.is_beneath_excess),
            levels,
        }
    }

    fn put_into(&self, desired: &mut DesiredState) -> Result<(), ChannelError> {
        desired.generation = self.generation;
        desired.is_beneath_excess = self.is_beneath_excess;
        let runs = self.levels.iter();
        let mut levels = runs.flat_map(|(level, count)| std::iter::repeat_n(level, *count));
        for grant in &mut desired.grants {
            let level = levels.next().ok_or(ChannelError::OutOfStep)?;
            (grant.limit, grant.idle_limit, grant.cause) = level.clone();
        }
        Ok(())
    }
}

/// It keeps only a digest of each part, since the server has one of these for every node.
#[derive(Default)]
pub struct AnswerPacker {
    hasher: RandomState,
    limits: Option<u64>,
    rest: Option<u64>,
}

impl AnswerPacker {
    pub fn pack(&mut self, mut desired: DesiredState) -> Result<PackedAnswer, ChannelError> {
        let limits = serde_json::to_string(&Limits::take_from(&mut desired))?;
        let rest = serde_json::to_string(&desired)?;
        Ok(PackedAnswer {
            limits: if_changed(limits, &mut self.limits, &self.hasher),
            rest: if_changed(rest, &mut self.rest, &self.hasher),
        })
    }
}

fn if_changed(part: String, last: &mut Option<u64>, hasher: &RandomState) -> Option<String> {
    let digest = hasher.hash_one(&part);
    if last.replace(digest) == Some(digest) {
        return None;
    }
    Some(part)
}

#[derive(Default)]
pub struct AnswerUnpacker {
    limits: Limits,
    rest: Option<DesiredState>,
}

impl AnswerUnpacker {
    pub fn unpack(&mut self, packed: PackedAnswer) -> Result<DesiredState, ChannelError> {
        if let Some(limits) = packed.limits {
            self.limits = serde_json::from_str(&limits)?;
        }
        if let Some(rest) = packed.rest {
            self.rest = Some(serde_json::from_str(&rest)?);
        }
        let mut desired = self.rest.clone().ok_or(ChannelError::OutOfStep)?;
        self.limits.put_into(&mut desired)?;
        Ok(desired)
    }
}
