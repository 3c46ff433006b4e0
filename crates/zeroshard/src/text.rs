//! Decodes a text file the same way however an editor saved it.

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// Decodes UTF-8, UTF-16 or Windows-1252, drops a byte-order mark and ends every line with `\n`.
#[doc(hidden)]
pub fn decode(bytes: &[u8]) -> String {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| (guess(bytes), 0));
    let body = &bytes[mark..];
    let text = if encoding == UTF_8 {
        utf8_or_windows_1252(body)
    } else {
        encoding.decode_without_bom_handling(body).0.into_owned()
    };
    unix_lines(text)
}

/// Turns CRLF and CR into LF.
pub(crate) fn unix_lines(text: String) -> String {
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text }
}

/// Text has no NUL characters, so zero bytes that keep to one side of each pair are the high
/// halves of UTF-16's letters, digits, spaces and line ends.
fn guess(bytes: &[u8]) -> &'static Encoding {
    let sample = &bytes[..bytes.len().min(4096)];
    let zeros = |side| sample.iter().skip(side).step_by(2).filter(|&&byte| byte == 0).count();
    let leads = |many: usize, few: usize| many > 2 * few && many >= sample.len() / 64;
    match (zeros(0), zeros(1)) {
        (even, odd) if leads(odd, even) => UTF_16LE,
        (even, odd) if leads(even, odd) => UTF_16BE,
        _ => UTF_8,
    }
}

/// Falls back only for the bytes that aren't UTF-8, so one stray byte doesn't garble the rest.
fn utf8_or_windows_1252(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.push_str(&WINDOWS_1252.decode_without_bom_handling(chunk.invalid()).0);
    }
    text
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
            b"caf\xc3\xa9 \x93\x80\x94\nend\n".to_vec(),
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
