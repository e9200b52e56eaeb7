-- Asks for a suggestion wherever the cursor comes to rest in insert mode, and inserts what the user accepts.

local documents = require("tokend.documents")
local ghost = require("tokend.ghost")
local keys = require("tokend.keys")
local server = require("tokend.server")

local M = {}

local QUICK_MS = 200 -- a sign for a shorter wait would only flicker

local config
local actions = {} -- by key
-- The one suggestion that is still wanted: { place, text, taken, cancel, late }. The first `taken` bytes of `text` were
-- accepted, and the rest belongs at `place`.
local current
local moves = 0

-- What is left of the suggestion at `place`; nil unless the user has only typed its beginning.
local function remainder(place)
  local origin = current and current.place
  if not origin or place.buffer ~= origin.buffer or place.row ~= origin.row or place.after ~= origin.after then
    return nil
  end
  local whole = origin.before .. current.text:sub(current.taken + 1)
  return #place.before >= #origin.before and vim.startswith(whole, place.before) and whole:sub(#place.before + 1) or nil
end

function M.text()
  local text = remainder(ghost.place())
  return text and text:find("%S") and text or nil
end

function M.is_waiting()
  return current ~= nil and current.cancel ~= nil
end

function M.redraw()
  local place, text = ghost.place(), M.text()
  if text then
    ghost.show(place, text)
    return keys.hold(place.buffer, actions)
  end
  keys.release()
  if M.is_waiting() and (current.late or server.progress()) then
    ghost.show_waiting(place, server.progress() or "...")
  else
    ghost.hide()
  end
end

function M.dismiss()
  local dismissed = current
  current = nil
  if dismissed and dismissed.cancel then
    dismissed.cancel()
  end
  M.redraw()
end

-- Inserts the suggestion as far as `pattern` matches, and returns whether there was one for this very place.
local function accept(pattern)
  local place, text = ghost.place(), M.text()
  if not text then
    return false
  end
  local part = text:match(pattern)
  local lines, column = vim.split(part, "\n", { plain = true }), #place.before
  vim.api.nvim_buf_set_text(0, place.row, column, place.row, column, lines)
  vim.api.nvim_win_set_cursor(0, { place.row + #lines, (#lines == 1 and column or 0) + #lines[#lines] })
  current.place, current.taken = ghost.place(), #current.text - #text + #part
  if part == text then
    M.dismiss()
  else
    M.redraw()
  end
  return true
end

function M.accept()
  return accept(".*")
end

function M.accept_line()
  return accept("^%s*[^\n]*")
end

function M.accept_word()
  local letters = "%w_\128-\255"
  local word = ("^%%s*[%s]+"):format(letters)
  return accept((M.text() or ""):find(word) and word or ("^%%s*[^%%s%s]+"):format(letters))
end

local function wanted(buffer)
  return documents.is_wanted(buffer) and vim.fn.pumvisible() == 0
end

local function params_at(place)
  local document = documents.sync(place.buffer)
  local files = config.files(place.buffer)
  return document
    and { textDocument = document, position = documents.position(place), files = #files > 0 and files or nil }
end

local function request(suggestion, explicit)
  local params = params_at(suggestion.place)
  if not params then
    return
  end
  local function show(text)
    if suggestion == current then
      suggestion.text = text
      M.redraw()
    end
  end
  params.explicit = explicit
  suggestion.cancel = server.request("tokend/suggest", params, function(result, complaint)
    suggestion.cancel = nil
    show(result and result.text or "")
    if complaint then
      server.report(complaint)
    end
  end, show)
  vim.defer_fn(function()
    suggestion.late = true
    show(suggestion.text)
  end, QUICK_MS)
end

local function begin(explicit)
  M.dismiss()
  local suggestion = { place = ghost.place(), text = "", taken = 0 }
  current = suggestion
  vim.defer_fn(function()
    -- If the cursor has moved on, the event that says so is yet to come.
    if suggestion == current and vim.deep_equal(suggestion.place, ghost.place()) then
      request(suggestion, explicit)
    end
  end, explicit and 0 or config.debounce_ms)
end

-- Asks for a whole block, even where automatic suggestions are off.
function M.ask()
  if vim.fn.mode() == "i" then
    begin(true)
  end
end

function M.follow_typing()
  local place = ghost.place()
  if current and (vim.deep_equal(place, current.place) or (remainder(place) or "") ~= "") then
    M.redraw()
  elseif vim.fn.mode() == "i" and wanted(place.buffer) then
    begin(false)
  else
    M.dismiss()
  end
end

-- Lets the server compute the prompt before the typing begins. Only typing starts the server, as that loads a model.
function M.follow_cursor()
  moves = moves + 1
  local move = moves
  vim.defer_fn(function()
    if move == moves and not current and server.is_running() and wanted(vim.api.nvim_get_current_buf()) then
      server.notify("tokend/cursor", params_at(ghost.place()))
    end
  end, config.debounce_ms)
end

function M.configure(options)
  M.dismiss()
  config, actions = options, {}
  for _, name in ipairs({ "accept_word", "accept_line", "accept" }) do
    if config[name .. "_key"] then
      actions[config[name .. "_key"]] = M[name]
    end
  end
end

return M
