//! Whether a state dict fits a model.

use std::collections::{HashMap, HashSet};

/// An entry's name, and its shape if it is a tensor with values.
pub type Outline = (String, Option<Vec<usize>>);

/// How a state dict and a model differ.
#[derive(Debug, PartialEq, Eq)]
pub struct Fit {
    /// The model's entries that the state dict lacks.
    pub missing: Vec<String>,
    /// The state dict's entries that the model lacks.
    pub unexpected: Vec<String>,
    /// Why it can't be loaded, if it can't.
    pub problem: Option<String>,
}

/// Shapes must always match. With `strict`, so must the sets of names.
pub fn fit(own: &[Outline], given: &[Outline], strict: bool) -> Fit {
    let absent = |from: &[Outline], of: &[Outline]| -> Vec<String> {
        let known: HashSet<_> = from.iter().map(|(name, _)| name).collect();
        of.iter().map(|(name, _)| name).filter(|name| !known.contains(name)).cloned().collect()
    };
    let (missing, unexpected) = (absent(given, own), absent(own, given));
    let some = |names: &[String]| match names {
        _ if !strict => None,
        [] => None,
        [name] => Some(name.clone()),
        [name, rest @ ..] => Some(format!("{name} and {} more", rest.len())),
    };
    let shapes: HashMap<_, _> = given.iter().map(|(name, shape)| (name, shape)).collect();
    let wrong = own.iter().find_map(|(name, shape)| match (shape.as_ref()?, shapes.get(name)?) {
        (_, None) => Some(format!("has no values for {name}")),
        (own, Some(given)) => {
            (own != given).then(|| format!("has {name} as {given:?}, not {own:?}"))
        }
    });
    let problem = (some(&missing).map(|names| format!("lacks {names}")))
        .or_else(|| some(&unexpected).map(|names| format!("has {names}, which the model lacks")))
        .or(wrong)
        .map(|problem| {
            format!("the state dict {problem}, so nothing was loaded; pass one of this model's")
        });
    Fit { missing, unexpected, problem }
}
