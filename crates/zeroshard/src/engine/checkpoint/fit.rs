//! Matches a checkpoint to a model, and says what doesn't fit.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::unsharded::Stored;
use crate::checkpoint::{Expected, LoadOptions, Manifest, SavedOptimizer, SavedParam, Tensors};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::layout::Raw;

/// How a checkpoint's names line up with a model's.
pub(super) struct Fit<'a> {
    /// The model's parameters that the checkpoint has weights for, by index.
    pub params: Vec<(usize, &'a SavedParam)>,
    /// Those of bytes that it has in another form.
    pub as_bytes: Vec<(usize, Stored<'a>)>,
    /// The model's buffers that it has, in the model's dtypes.
    pub buffers: Tensors<'static>,
    pub missing: Vec<String>,
    pub unexpected: Vec<String>,
}

impl Engine {
    pub(super) fn fit<'a>(
        &self,
        path: &Path,
        manifest: &'a Manifest,
        buffers: &'a Tensors<'static>,
        options: &LoadOptions,
        expected: &Expected,
    ) -> Result<Fit<'a>> {
        let refuse = |problem: String, remedy: &str| {
            Error::Checkpoint(format!(
                "{} {problem}, so nothing was loaded; {remedy}",
                path.display()
            ))
        };
        let differs = |name: &str, saved: String, own: String| {
            let problem = format!("has {name} as {saved}, but the model has it as {own}");
            refuse(problem, "build the model that was saved")
        };
        let params: HashMap<&str, _> = manifest.params.iter().map(|p| (&*p.name, p)).collect();
        let plain_params: HashMap<_, _> =
            params.iter().map(|(name, p)| (unwrapped(name), p)).collect();
        let plain_buffers: HashMap<_, _> = buffers.iter().map(|b| (unwrapped(b.0), b)).collect();
        // A tied weight is found under any of its names.
        let ties: HashMap<&str, &str> =
            manifest.keys.iter().map(|key| (&*key.name, &*key.target)).collect();
        let (mut used, mut missing) = (HashSet::new(), Vec::new());
        let (mut found, mut as_bytes) = (Vec::new(), Vec::new());
        for (index, param) in self.layout.params.iter().enumerate() {
            let name = &*param.name;
            let saved = params.get(name).or_else(|| params.get(ties.get(name)?));
            let saved = saved.or_else(|| plain_params.get(&unwrapped(name)).copied());
            let other = match (saved, plain_buffers.get(&unwrapped(name))) {
                (Some(saved), _) => {
                    saved.raw.is_none().then_some((&saved.name, Stored::Weight(saved)))
                }
                (None, buffer) => buffer.map(|(name, buffer)| (*name, Stored::Buffer(buffer))),
            };
            if let Some((name, stored)) =
                other.filter(|(_, s)| param.raw.as_ref().is_some_and(|raw| s.is_like(raw)))
            {
                used.insert(name);
                as_bytes.push((index, stored));
                continue;
            }
            let Some(saved) = saved else {
                missing.push(param.name.clone());
                continue;
            };
            used.insert(&saved.name);
            if saved.dtype.is_none()
                && saved.raw.is_none()
                && param.raw.as_ref().is_some_and(|raw| raw.shape == saved.shape)
            {
                continue;
            }
            if (&saved.shape, &saved.raw) != (&param.shape, &param.raw) {
                let show = |shape: &[usize], raw: &Option<Raw>| match raw {
                    Some(Raw { dtype, shape }) => format!("{dtype} {shape:?}"),
                    None => format!("{shape:?}"),
                };
                return Err(differs(
                    name,
                    show(&saved.shape, &saved.raw),
                    show(&param.shape, &param.raw),
                ));
            }
            found.extend(saved.dtype.map(|_| (index, *saved)));
        }
        let mut converted = Tensors::new();
        for (name, (dtype, shape)) in &expected.buffers {
            let tied = || buffers.get_key_value(*ties.get(&**name)?);
            let plain = || plain_buffers.get(&unwrapped(name)).copied();
            let Some((saved_name, saved)) =
                buffers.get_key_value(name).or_else(tied).or_else(plain)
            else {
                missing.push(name.clone());
                continue;
            };
            used.insert(saved_name);
            // Some get their shape in the first forward, as fake quantisation's do.
            let is_unshaped = shape.iter().product::<usize>() <= 1;
            let buffer = saved.to_type(*dtype).filter(|b| b.shape == *shape || is_unshaped);
            let buffer = buffer.ok_or_else(|| {
                differs(
                    name,
                    format!("{} {:?}", saved.dtype, saved.shape),
                    format!("{dtype} {shape:?}"),
                )
            })?;
            converted.insert(name.clone(), buffer);
        }
        let saved = manifest.params.iter().filter(|p| p.dtype.is_some()).map(|p| &p.name);
        let unexpected: Vec<String> =
            saved.chain(buffers.keys()).filter(|name| !used.contains(name)).cloned().collect();

        let problems = [
            some_of(&missing).map(|names| format!("lacks {names}")),
            some_of(&unexpected).map(|names| format!("has {names}, which the model lacks")),
        ];
        let problem = problems.into_iter().flatten().collect::<Vec<_>>().join(", and ");
        if options.strict && !problem.is_empty() {
            let remedy = "build the model that was saved, or turn strict loading off";
            return Err(refuse(problem, remedy));
        }
        if options.loads_optimizer()
            && let Some(problem) = self.other_optimizer(&found, expected)
        {
            return Err(refuse(
                problem,
                "use the saved one, or load without the optimizer's state",
            ));
        }
        Ok(Fit { params: found, as_bytes, buffers: converted, missing, unexpected })
    }

    /// Says so if some parameter's saved state is of no use to its optimizer.
    fn other_optimizer(
        &self,
        params: &[(usize, &SavedParam)],
        expected: &Expected,
    ) -> Option<String> {
        params.iter().find_map(|&(index, saved)| {
            let state = self.groups[index].and(saved.optimizer.as_ref())?;
            let SavedOptimizer { name, built_in, moments, .. } = state;
            let own = match self.foreign_name(index, &expected.optimizer) {
                Some(own) if own == name && !built_in => return None,
                Some(own) => format!("PyTorch's own {own}"),
                None => {
                    let rule = self.updater(index)?.hyper()?.rule;
                    // Adam and AdamW differ only in how they decay.
                    let alike = name.trim_end_matches('W') == rule.name().trim_end_matches('W');
                    // PyTorch's own Muon keeps the same state as ours.
                    if alike && (*built_in || name == "Muon") && moments == rule.moments() {
                        return None;
                    }
                    format!("{} with {:?}", rule.name(), rule.moments())
                }
            };
            Some(format!(
                "has the state of {}{} with {moments:?} for {}, but the optimizer is {own}",
                if *built_in { "" } else { "PyTorch's own " },
                name.escape_debug(),
                self.layout.params[index].name
            ))
        })
    }
}

/// A name without what `torch.compile` and `checkpoint_wrapper` add to it.
pub(crate) fn unwrapped(name: &str) -> String {
    name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")
}

/// The first few names and a count, or `None` if there are none.
fn some_of(names: &[String]) -> Option<String> {
    const SHOWN: usize = 3;
    let shown: Vec<_> = names.iter().take(SHOWN).map(|n| n.escape_debug().to_string()).collect();
    match names.len() {
        0 => None,
        1..=SHOWN => Some(shown.join(", ")),
        len => Some(format!("{} and {} more", shown.join(", "), len - SHOWN)),
    }
}
