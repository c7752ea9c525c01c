//! [`Replica`], with its broadcast, its averaging of gradients and its check.

use burn_core::module::Module;
use burn_optim::GradientsParams;

use crate::Result;
use crate::gradients::{self, Gradients};
use crate::ringway::Group;
use crate::weights::Weights;

/// This rank's part in data-parallel training.
///
/// All ranks make the same calls in the same order, on models whose parameters have the same paths,
/// shapes and types. If they do not, each gets an error that says who differs, and in what. One
/// `Replica` may serve several models. Every call initialises the parameters that are still lazy.
///
/// A parameter goes by its path, such as `layers.0.weight`, since its `ParamId` differs between
/// processes. Where a hand-written module gives none, or the same one twice, `#` and a count are added.
#[derive(Clone, Debug)]
pub struct Replica {
    pub(crate) core: ringway_replica::Replica,
    #[cfg(feature = "overlap")]
    pub(crate) order: crate::overlap::Order,
}

impl Replica {
    /// Joins the job that launched this process, as [`Group::from_env`] does. With no launcher it is
    /// a group of one, in which the calls change nothing.
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(Group::from_env()?))
    }

    /// Trains with the other ranks of `group`.
    pub fn new(group: Group) -> Self {
        Self {
            core: ringway_replica::Replica::new(group),
            #[cfg(feature = "overlap")]
            order: Default::default(),
        }
    }

    /// Sets the most that one collective carries, 4 MiB by default. All ranks must set the same.
    #[must_use]
    pub fn with_bucket_bytes(mut self, bytes: usize) -> Self {
        self.core = self.core.with_bucket_bytes(bytes);
        self
    }

    /// The group, for any other collective.
    pub fn group(&self) -> &Group {
        self.core.group()
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.core.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.core.size()
    }

    /// Gives `model` the values that it has on rank 0: all its parameters, also frozen ones, and its
    /// running statistics. Call it once the model has been built or loaded.
    ///
    /// Each parameter keeps its `ParamId`, its device and whether it requires a gradient, and tied ones
    /// stay tied. After an error, `model` is as it was.
    ///
    /// # Panics
    ///
    /// If a hand-written module does not `map` the parameters that it `visit`s, in the same order.
    pub fn broadcast<M: Module>(&self, model: &mut M) -> Result<()> {
        // A running state keeps its last update pending, and that update would later replace the broadcast
        // value. `valid` applies the update first.
        drop(model.valid());
        let mut weights = Weights::of(model);
        self.core.broadcast(&mut weights)?;
        if self.size() > 1 {
            *model = weights.put_into(model.clone());
        }
        Ok(())
    }

    /// Replaces the gradient of every parameter of `model` with its average over the ranks. Call it
    /// before the optimiser's `step`.
    ///
    /// A rank that lacks a gradient counts as zeros, and is given the average too. A parameter that has
    /// none on any rank stays without, so that the optimiser passes it over as it would in one process.
    pub fn average_gradients<M: Module>(
        &self,
        model: &M,
        gradients: &mut GradientsParams,
    ) -> Result<()> {
        self.core.average_gradients(&mut Gradients::new(gradients::slots(model), gradients))
    }

    /// Checks that all ranks hold the same parameters, bit for bit. If they do not, every rank gets an
    /// error of the kind [`Values`](crate::ErrorKind::Values) that names the parameter and the ranks.
    ///
    /// Each rank keeps its own running statistics, so values are not compared where the field's name
    /// begins with `running_`, as in batch norm.
    pub fn check<M: Module>(&self, model: &M) -> Result<()> {
        self.core.check(&mut Weights::of(model))
    }
}
