use std::{error::Error, fmt, time::Duration};

/// A setting with an impossible value. The message names the setting and the rule it breaks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidSetting {
    pub(crate) setting: String,
    pub(crate) rule: String,
}

impl InvalidSetting {
    /// An error that reads `invalid {setting}: {rule}`.
    pub fn new(setting: impl Into<String>, rule: impl Into<String>) -> Self {
        Self { setting: setting.into(), rule: rule.into() }
    }

    /// The setting's name, or its JSON path in a gRPC service config.
    pub fn setting(&self) -> &str {
        &self.setting
    }
}

impl fmt::Display for InvalidSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "invalid {}: {}", self.setting, self.rule)
    }
}

impl Error for InvalidSetting {}

/// Checks a number against a rule that code and config files share.
pub(crate) fn require(
    setting: &str,
    value: f64,
    holds: bool,
    rule: &str,
) -> Result<(), InvalidSetting> {
    match holds {
        true => Ok(()),
        false => Err(InvalidSetting::new(setting, format!("must be {rule}, not {value}"))),
    }
}

pub(crate) fn above_zero(setting: &str, time: Duration) -> Result<Duration, InvalidSetting> {
    if time.is_zero() { Err(InvalidSetting::new(setting, "must be above 0s")) } else { Ok(time) }
}

/// A bad argument in code is a bug, so it panics at the caller's line.
#[track_caller]
pub(crate) fn or_panic<T>(checked: Result<T, InvalidSetting>) -> T {
    match checked {
        Ok(value) => value,
        Err(invalid) => panic!("{invalid}"),
    }
}
