//! A `VarMap`'s weights and gradients, as the core sees them.

use std::collections::HashSet;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{DType, Var};
use candle_nn::VarMap;
use ringway_replica::{Cause, Float, Parameter, Tensors};

use crate::host;

pub(crate) struct Weights(Vec<(String, Var)>);

pub(crate) struct Gradients<'a> {
    vars: Vec<(String, Var)>,
    store: &'a mut GradStore,
}

impl Weights {
    pub fn of(vars: &VarMap) -> Self {
        Self(distinct(vars))
    }
}

impl Tensors for Weights {
    fn describe(&mut self) -> Result<Vec<Parameter>, Cause> {
        self.0.iter().map(|(name, var)| describe(name, var)).collect()
    }

    fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause> {
        Ok(host::read(&self.0[index].1, bytes)?)
    }

    fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause> {
        let (_, var) = &self.0[index];
        Ok(var.set(&host::like(var, bytes)?)?)
    }
}

impl<'a> Gradients<'a> {
    pub fn of(vars: &VarMap, store: &'a mut GradStore) -> Self {
        Self { vars: distinct(vars), store }
    }
}

impl Tensors for Gradients<'_> {
    fn describe(&mut self) -> Result<Vec<Parameter>, Cause> {
        let describe = |(name, var): &(String, Var)| {
            let dtype = var.dtype();
            // Skipping this gradient would let the optimiser make the ranks' weights diverge.
            if dtype.is_float() && float(dtype).is_none() && self.store.get(var).is_some() {
                let dtype = dtype.as_str();
                return Err(
                    format!("`{name}` has a gradient in {dtype}, which has no average").into()
                );
            }
            describe(name, var)
        };
        self.vars.iter().map(describe).collect()
    }

    fn is_present(&self, index: usize) -> bool {
        self.store.get(&self.vars[index].1).is_some()
    }

    fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause> {
        let (_, var) = &self.vars[index];
        let gradient = self.store.get(var).ok_or("it has no gradient")?;
        let (found, wanted) = ((gradient.dtype(), gradient.dims()), (var.dtype(), var.dims()));
        if found != wanted {
            return Err(format!("it is {wanted:?}, but its gradient is {found:?}").into());
        }
        Ok(host::read(gradient, bytes)?)
    }

    fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause> {
        let (_, var) = &self.vars[index];
        self.store.insert(var, host::like(var, bytes)?);
        Ok(())
    }
}

/// Each variable once, under the first of its names.
fn distinct(vars: &VarMap) -> Vec<(String, Var)> {
    let map = vars.data().lock().unwrap_or_else(PoisonError::into_inner);
    let mut named: Vec<_> = map.iter().map(|(name, var)| (name.clone(), var.clone())).collect();
    named.sort_by(|a, b| a.0.cmp(&b.0));
    let mut seen = HashSet::new();
    named.retain(|(_, var)| seen.insert(var.id()));
    named
}

fn describe(name: &str, var: &Var) -> Result<Parameter, Cause> {
    let dtype = var.dtype();
    let parameter = match (float(dtype), dtype.size_in_bytes()) {
        (Some(float), _) => Parameter::float(name, var.dims(), float),
        (None, 0) => {
            return Err(format!("`{name}` is {}, which candle cannot copy", dtype.as_str()).into());
        }
        (None, size) => {
            Parameter::opaque(name, var.dims(), dtype.as_str(), var.elem_count() * size)
        }
    };
    let is_statistic = name.rsplit('.').next().is_some_and(|last| last.starts_with("running_"));
    Ok(parameter.with_check(!is_statistic))
}

fn float(dtype: DType) -> Option<Float> {
    match dtype {
        DType::F16 => Some(Float::F16),
        DType::BF16 => Some(Float::Bf16),
        DType::F32 => Some(Float::F32),
        DType::F64 => Some(Float::F64),
        _ => None,
    }
}
