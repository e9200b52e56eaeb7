-- Keeps the server's copies of the buffers up to date. Edits are noted as they happen, and sent before a request.

local server = require("tokend.server")

local M = {}

-- By buffer: { run, uri, version, count, head, tail }. The server has `count` lines. After an edit, `head` and `tail`
-- count the lines at either end that are still the same.
local open = {}

local SEQUENCES = { -- well-formed UTF-8, as in the Unicode standard's table 3-7
  "^[\194-\223][\128-\191]",
  "^\224[\160-\191][\128-\191]",
  "^[\225-\236\238\239][\128-\191][\128-\191]",
  "^\237[\128-\159][\128-\191]",
  "^\240[\144-\191][\128-\191][\128-\191]",
  "^[\241-\243][\128-\191][\128-\191][\128-\191]",
  "^\244[\128-\143][\128-\191][\128-\191]",
}

-- JSON cannot carry other bytes, so each becomes a question mark.
function M.as_utf8(text)
  return (
    text:gsub("[\128-\255][\128-\191]*", function(bytes)
      for _, sequence in ipairs(SEQUENCES) do
        local character = bytes:match(sequence)
        if character then
          return character .. ("?"):rep(#bytes - #character)
        end
      end
      return ("?"):rep(#bytes)
    end)
  )
end

local function text_of(buffer, first, last)
  local lines = vim.api.nvim_buf_get_lines(buffer, first, last, true)
  table.insert(lines, "")
  -- To the server a lone carriage return would end a line.
  return M.as_utf8((table.concat(lines, "\n"):gsub("\r\n?", { ["\r"] = " " })))
end

-- Whether the buffer may be shown to the model without the user asking.
function M.is_wanted(buffer)
  return vim.bo[buffer].buftype == "" and not (vim.b[buffer].tokend_off or vim.g.tokend_off)
end

-- The server shows only `file:` documents to the model beside others.
local function uri_of(buffer)
  local name = vim.api.nvim_buf_get_name(buffer)
  if name ~= "" and M.is_wanted(buffer) then
    return vim.uri_from_bufnr(buffer)
  end
  return ("untitled:%d/%s"):format(buffer, name ~= "" and M.as_utf8(vim.fn.fnamemodify(name, ":t")) or "untitled")
end

function M.rows(first, last)
  return { start = { line = first, character = 0 }, ["end"] = { line = last, character = 0 } }
end

function M.position(place)
  local before = M.as_utf8(place.before)
  local _, characters = before:gsub("[^\128-\191]", "")
  local _, surrogates = before:gsub("[\240-\244]", "")
  return { line = place.row, character = characters + surrogates }
end

function M.close(buffer)
  local document = open[buffer]
  open[buffer] = nil
  if document and server.is_running() and document.run == server.start() then
    server.notify("textDocument/didClose", { textDocument = { uri = document.uri } })
  end
end

local function watch(buffer, document)
  vim.api.nvim_buf_attach(buffer, false, {
    on_lines = function(_, _, _, first, _, last)
      local count = vim.api.nvim_buf_line_count(buffer)
      local tail = count > 1 and math.max(0, count - last) or 0 -- an emptied buffer keeps a line that no edit made
      document.head, document.tail = math.min(document.head or first, first), math.min(document.tail or tail, tail)
      return open[buffer] ~= document
    end,
    on_reload = function()
      document.head, document.tail = 0, 0
    end,
    on_detach = function()
      if open[buffer] == document then
        M.close(buffer)
      end
    end,
  })
end

local function open_document(buffer, run)
  local document = { run = run, uri = uri_of(buffer), version = 0, count = vim.api.nvim_buf_line_count(buffer) }
  open[buffer] = document
  watch(buffer, document)
  local item = { uri = document.uri, languageId = vim.bo[buffer].filetype, version = 0, text = text_of(buffer, 0, -1) }
  server.notify("textDocument/didOpen", { textDocument = item })
end

local function send_edits(buffer, document)
  local count = vim.api.nvim_buf_line_count(buffer)
  local fewest = math.min(count, document.count)
  local head = math.min(document.head, fewest)
  local tail = math.min(document.tail, fewest - head)
  local change = { range = M.rows(head, document.count - tail), text = text_of(buffer, head, count - tail) }
  document.version, document.count, document.head, document.tail = document.version + 1, count, nil, nil
  server.notify("textDocument/didChange", {
    textDocument = { uri = document.uri, version = document.version },
    contentChanges = { change },
  })
end

-- Starts the server if need be. Returns the buffer's identifier there, or nil and why there is no server.
function M.sync(buffer)
  local run, failure = server.start()
  if not run then
    return nil, failure
  end
  for other, document in pairs(open) do
    if document.run ~= run or document.uri ~= uri_of(other) then
      M.close(other)
    elseif document.head then
      send_edits(other, document)
    end
  end
  if not open[buffer] then
    open_document(buffer, run)
  end
  return { uri = open[buffer].uri }
end

return M
