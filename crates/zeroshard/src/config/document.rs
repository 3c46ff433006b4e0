//! A config as written: a tree that keeps each key's line, and where the text came from.

use serde_json::Value;

/// The longest config that is read.
pub const MAX_BYTES: usize = 1 << 20;
/// The most sections and lists that may enclose a value, counting the config itself.
pub const MAX_DEPTH: usize = 32;

/// A section's keys, in the order written.
pub type Section = Vec<Member>;

#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    /// `None` for a key that was set in code.
    pub line: Option<usize>,
    pub node: Node,
}

#[derive(Clone, Debug)]
pub enum Node {
    Section(Section),
    /// Anything but an object.
    Leaf(Value),
}

impl Node {
    /// Converts a value set in code, or gives `None` if it nests more than `room` deep.
    pub fn from_value(value: &Value, room: usize) -> Option<Node> {
        match value {
            Value::Object(map) => {
                let room = room.checked_sub(1)?;
                let member = |(name, value): (&String, &Value)| {
                    Some(Member {
                        name: name.clone(),
                        line: None,
                        node: Node::from_value(value, room)?,
                    })
                };
                map.iter().map(member).collect::<Option<_>>().map(Node::Section)
            }
            Value::Array(items) => {
                let room = room.checked_sub(1)?;
                let item = |item| Some(Node::from_value(item, room)?.to_value());
                items.iter().map(item).collect::<Option<_>>().map(Node::Leaf)
            }
            _ => Some(Node::Leaf(value.clone())),
        }
    }

    pub fn to_value(&self) -> Value {
        match self {
            Node::Section(section) => to_value(section),
            Node::Leaf(value) => value.clone(),
        }
    }
}

pub fn to_value(section: &Section) -> Value {
    section.iter().map(|member| (member.name.clone(), member.node.to_value())).collect()
}

/// The key at a dotted path.
pub fn find<'a>(section: &'a Section, path: &str) -> Option<&'a Member> {
    let Some((first, rest)) = path.split_once('.') else {
        return section.iter().find(|member| member.name == path);
    };
    match &find(section, first)?.node {
        Node::Section(inner) => find(inner, rest),
        Node::Leaf(_) => None,
    }
}

/// Removes the key at a dotted path, and the sections that this empties.
pub fn remove(section: &mut Section, path: &str) {
    section.retain_mut(|member| match (path.split_once('.'), &mut member.node) {
        (Some((first, rest)), Node::Section(inner)) if member.name == first => {
            remove(inner, rest);
            !inner.is_empty()
        }
        _ => member.name != path,
    });
}

/// Sets the key at a dotted path. Sections on the way are created, in place of any other value.
pub fn insert(section: &mut Section, path: &str, node: Node) {
    let Some((first, rest)) = path.split_once('.') else {
        remove(section, path);
        return section.push(Member { name: path.into(), line: None, node });
    };
    if let Some(Member { node: Node::Section(inner), .. }) =
        section.iter_mut().find(|member| member.name == first)
    {
        return insert(inner, rest, node);
    }
    let mut inner = Section::new();
    insert(&mut inner, rest, node);
    insert(section, first, Node::Section(inner));
}

/// Where a config came from.
#[derive(Clone, Debug)]
pub enum Origin {
    File(String),
    /// Text of several lines.
    Text,
    /// One line of text, such as a serialized dict, where a line number would tell nothing.
    Inline,
}

impl Origin {
    /// Starts `message` with the place that it is about.
    pub fn at(&self, line: Option<usize>, message: impl AsRef<str>) -> String {
        let message = message.as_ref();
        match (self, line) {
            (Origin::File(name), Some(line)) => format!("{name}, line {line}: {message}"),
            (Origin::File(name), None) => format!("{name}: {message}"),
            (Origin::Text, Some(line)) => format!("config, line {line}: {message}"),
            _ => format!("config: {message}"),
        }
    }
}

/// A user's text, made short and free of control characters so that a message stays one line.
pub fn excerpt(text: &str) -> String {
    let mut chars = text.chars().map(|c| if c.is_control() { '\u{fffd}' } else { c });
    let head: String = chars.by_ref().take(100).collect();
    if chars.next().is_some() { head + "..." } else { head }
}

/// The dotted path of `name` in the section at `parent`.
pub fn join(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}") }
}
