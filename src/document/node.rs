use std::fmt;

use super::value::Value;
use crate::decide::setting::InvalidSetting;

pub(crate) type Checked<T> = Result<T, InvalidSetting>;

/// A value in a config that knows its path, so that every error can name it.
#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    value: &'a Value,
    path: Path<'a>,
}

#[derive(Clone, Copy)]
enum Path<'a> {
    Root,
    Key(&'a Node<'a>, &'a str),
    Index(&'a Node<'a>, usize),
}

/// Compares names without regard to letter case, `_` or `-`.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.bytes().filter(|byte| !b"_-".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

impl<'a> Node<'a> {
    pub(crate) fn root(value: &'a Value) -> Self {
        Self { value, path: Path::Root }
    }

    pub(crate) fn must_be(&self, rule: &str) -> InvalidSetting {
        InvalidSetting::new(self.to_string(), format!("must be {rule}"))
    }

    /// A `null` counts as absent.
    pub(crate) fn get(&'a self, key: &'a str) -> Checked<Option<Self>> {
        let mut found = self
            .table()?
            .iter()
            .filter(|(name, value)| !matches!(value, Value::Null) && same_name(name, key));
        match (found.next(), found.next()) {
            (_, Some(_)) => Err(self.child(key, self.value).must_be("given only once")),
            (found, None) => Ok(found.map(|(_, value)| self.child(key, value))),
        }
    }

    /// Reads the value under `key`, if there is one.
    pub(crate) fn read<T>(
        &'a self,
        key: &'a str,
        read: impl FnOnce(&Node<'_>) -> Checked<T>,
    ) -> Checked<Option<T>> {
        self.get(key)?.as_ref().map(read).transpose()
    }

    pub(crate) fn require(&'a self, key: &'a str) -> Checked<Self> {
        self.get(key)?.ok_or_else(|| self.child(key, self.value).must_be("present"))
    }

    pub(crate) fn allow_only(&'a self, keys: &[&str]) -> Checked<()> {
        match self.table()?.iter().find(|(name, _)| !keys.iter().any(|key| same_name(name, key))) {
            Some((name, value)) => Err(self
                .child(name, value)
                .must_be(&format!("one of the keys {}", keys.join(", ")))),
            None => Ok(()),
        }
    }

    pub(crate) fn items(&'a self) -> Checked<impl Iterator<Item = Self>> {
        let Value::List(items) = self.value else { return Err(self.must_be("a list")) };
        Ok(items
            .iter()
            .enumerate()
            .map(move |(index, value)| Self { value, path: Path::Index(self, index) }))
    }

    pub(crate) fn text(&self) -> Checked<&'a str> {
        let Value::Text(text) = self.value else { return Err(self.must_be("a string")) };
        Ok(text.trim())
    }

    /// Protobuf's JSON and environment variables both put numbers in strings.
    pub(crate) fn number(&self) -> Checked<f64> {
        match self.value {
            Value::Number(number) => Some(*number),
            Value::Text(text) => text.trim().parse().ok(),
            _ => None,
        }
        .ok_or_else(|| self.must_be("a number"))
    }

    pub(crate) fn whole<T: TryFrom<u64>>(&self) -> Checked<T> {
        let number = self.number().ok().filter(|number| *number >= 0.0 && number.fract() == 0.0);
        let number = number.ok_or_else(|| self.must_be("a whole number, not negative"))?;
        T::try_from(number as u64).map_err(|_| {
            let largest = (0..u64::BITS)
                .map(|shift| u64::MAX >> shift)
                .find(|&limit| T::try_from(limit).is_ok());
            self.must_be(&format!("at most {}, not {number}", largest.unwrap_or(0)))
        })
    }

    /// Passes the number to a constructor, and puts this node's path in the constructor's error.
    pub(crate) fn number_for<T>(&self, construct: impl FnOnce(f64) -> Checked<T>) -> Checked<T> {
        self.blame(construct(self.number()?))
    }

    /// Puts this node's path in the error of a check that code and configs share.
    pub(crate) fn blame<T>(&self, checked: Checked<T>) -> Checked<T> {
        checked.map_err(|invalid| InvalidSetting { setting: self.to_string(), ..invalid })
    }

    pub(crate) fn flag(&self) -> Checked<bool> {
        match self.value {
            Value::Bool(flag) => Some(*flag),
            Value::Text(text) => text.trim().to_ascii_lowercase().parse().ok(),
            _ => None,
        }
        .ok_or_else(|| self.must_be("true or false"))
    }

    pub(crate) fn grpc_codes(&'a self) -> Checked<Vec<i32>> {
        const NAMES: [&str; 17] = [
            "OK",
            "CANCELLED",
            "UNKNOWN",
            "INVALID_ARGUMENT",
            "DEADLINE_EXCEEDED",
            "NOT_FOUND",
            "ALREADY_EXISTS",
            "PERMISSION_DENIED",
            "RESOURCE_EXHAUSTED",
            "FAILED_PRECONDITION",
            "ABORTED",
            "OUT_OF_RANGE",
            "UNIMPLEMENTED",
            "INTERNAL",
            "UNAVAILABLE",
            "DATA_LOSS",
            "UNAUTHENTICATED",
        ];
        let code = |item: Node<'_>| {
            let number = item.whole::<i32>().ok();
            let text = item.text().unwrap_or_default();
            let found = (0..)
                .zip(NAMES)
                .find(|&(code, name)| number == Some(code) || same_name(text, name));
            found.map(|(code, _)| code).ok_or_else(|| {
                item.must_be("a gRPC status code: a name such as \"UNAVAILABLE\", or 0 to 16")
            })
        };
        self.items()?.map(code).collect()
    }

    pub(crate) fn is_table(&self) -> bool {
        matches!(self.value, Value::Table(_))
    }

    fn table(&self) -> Checked<&'a [(String, Value)]> {
        let Value::Table(entries) = self.value else {
            return Err(self.must_be("a table of keys and values"));
        };
        Ok(entries)
    }

    fn child(&'a self, key: &'a str, value: &'a Value) -> Self {
        Self { value, path: Path::Key(self, key) }
    }
}

impl fmt::Display for Node<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path {
            Path::Root => f.write_str("config"),
            Path::Key(Node { path: Path::Root, .. }, key) => write!(f, "{}", key.escape_debug()),
            Path::Key(parent, key) => write!(f, "{parent}.{}", key.escape_debug()),
            Path::Index(parent, index) => write!(f, "{parent}[{index}]"),
        }
    }
}
