//! Decodes a text file the same way however an editor saved it.

use std::path::Path;

use disarm::api::{decode_to_utf8, detect_encoding};

/// Decodes UTF-8, UTF-16 or a legacy code page, drops a byte-order mark and ends every line with `\n`.
#[doc(hidden)]
pub fn decode(bytes: &[u8]) -> String {
    let decoded = decode_to_utf8(bytes, None, 0.0, false);
    unix_lines(decoded.expect("any guess is accepted, and bad bytes are replaced").text)
}

/// [`decode`] for a file whose words matter. A warning says where that took a guess, or lost bytes.
#[doc(hidden)]
pub fn decode_file(bytes: &[u8], path: &Path) -> String {
    let text = decode(bytes);
    if let Err(error) = str::from_utf8(bytes) {
        let (guess, name) = (detect_encoding(bytes).label, path.display());
        let is_damaged = text.contains(char::REPLACEMENT_CHARACTER);
        if !guess.starts_with("UTF-") {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            tracing::warn!(
                "line {line} of {name} is not UTF-8, so the whole file is read as {guess}; if that \
                 is wrong, mend the line or save the file as UTF-8"
            );
        } else if is_damaged {
            tracing::warn!("{name} has damaged {guess}, which is read as \u{fffd}; mend the file");
        }
    }
    text
}

/// Turns CRLF and CR into LF.
pub(crate) fn unix_lines(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16 = |text: &str, order: fn(u16) -> [u8; 2]| -> Vec<u8> {
            text.encode_utf16().flat_map(order).collect()
        };
        let (text, marked) = ("café “€”\nend\n", "\u{feff}café “€”\r\nend\r");
        for bytes in [
            text.as_bytes().to_vec(),
            marked.as_bytes().to_vec(),
            utf16(text, u16::to_le_bytes),
            utf16(text, u16::to_be_bytes),
            utf16(marked, u16::to_le_bytes),
            utf16(marked, u16::to_be_bytes),
            b"caf\xe9 \x93\x80\x94\r\nend\r\n".to_vec(),
        ] {
            assert_eq!(decode(&bytes), text, "{bytes:?}");
        }
    }

    #[test]
    fn a_stray_nul_is_not_utf16() {
        let text = format!("a\0{}", "plain text ".repeat(50));
        assert_eq!(decode(text.as_bytes()), text);
        assert_eq!(decode(b""), "");
    }
}
