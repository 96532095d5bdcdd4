//! The value of the rotate annotation: `[revoke:][source=NAME:]ANYTHING`.

use super::names::REVOKE_PREFIX;

const SOURCE_PREFIX: &str = "source=";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RotateRequest<'a> {
    pub revokes: bool,
    /// The item of `spec.sources` that the request is for. `None` means every source.
    pub source: Option<&'a str>,
}

impl<'a> RotateRequest<'a> {
    pub fn parse(value: &'a str) -> Self {
        let rest = value.strip_prefix(REVOKE_PREFIX);
        let source =
            rest.unwrap_or(value).strip_prefix(SOURCE_PREFIX).and_then(|named| named.split(':').next());
        Self { revokes: rest.is_some(), source }
    }

    /// Formats the annotation's value. `unique` makes it differ from earlier values.
    pub fn value(self, unique: &str) -> String {
        let source = self.source.map(|name| format!("{SOURCE_PREFIX}{name}:")).unwrap_or_default();
        format!("{}{source}{unique}", if self.revokes { REVOKE_PREFIX } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_reads_back() {
        for revokes in [false, true] {
            for source in [None, Some("cart")] {
                let request = RotateRequest { revokes, source };
                assert_eq!(RotateRequest::parse(&request.value("2030-01-01T12:00:00Z")), request);
            }
        }
    }
}
