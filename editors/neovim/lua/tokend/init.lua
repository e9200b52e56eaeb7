-- tokend for Neovim: suggestions as ghost text, and rewrites of a selection. See :help tokend.

local rewrite = require("tokend.rewrite")
local server = require("tokend.server")
local suggest = require("tokend.suggest")

local M = {
  accept = suggest.accept,
  accept_word = suggest.accept_word,
  accept_line = suggest.accept_line,
  dismiss = suggest.dismiss,
  suggest = suggest.ask,
  suggestion = suggest.text,
}

local defaults = {
  cmd = { "tokend", "lsp" },
  accept_key = "<Tab>",
  accept_word_key = "<M-Right>",
  accept_line_key = "<M-Down>",
  debounce_ms = 30,
  files = function(_)
    return {}
  end,
}

local highlights = {
  TokendGhost = "Comment",
  TokendWaiting = "TokendGhost",
  TokendAdded = "DiffAdd",
  TokendRemoved = "DiffDelete",
}

function M.status()
  return server.progress() or rewrite.is_waiting() and "rewriting" or suggest.is_waiting() and "suggesting" or ""
end

local function create_autocommands()
  local group = vim.api.nvim_create_augroup("tokend", { clear = true })
  local function on(events, callback, pattern)
    vim.api.nvim_create_autocmd(events, { group = group, callback = callback, pattern = pattern })
  end
  on({ "TextChangedI", "CursorMovedI" }, suggest.follow_typing)
  on({ "CursorMoved", "BufEnter" }, suggest.follow_cursor)
  on({ "InsertLeave", "BufLeave", "CompleteChanged" }, suggest.dismiss)
  on("ModeChanged", function() -- Ctrl-C leaves insert mode with no InsertLeave
    if vim.fn.mode() ~= "i" then
      suggest.dismiss()
    end
  end)
  on("User", function()
    suggest.redraw()
    rewrite.redraw()
    vim.cmd("redrawstatus")
  end, "TokendStatus")
end

local function create_commands()
  local create = vim.api.nvim_create_user_command
  local function rewriter(with_preview)
    return function(command)
      rewrite.start(command.line1, command.line2, command.args, with_preview)
    end
  end
  create("TokendRewrite", rewriter(false), { range = true, nargs = "+", desc = "Rewrite the lines as instructed" })
  create("TokendPreview", rewriter(true), { range = true, nargs = "+", desc = "Show what a rewrite would change" })
  create("TokendApply", rewrite.apply, { desc = "Apply the previewed rewrites" })
  create("TokendCancel", rewrite.cancel, { desc = "Give up the running and previewed rewrites" })
  create("TokendRestart", server.restart, { desc = "Start the server anew" })
end

function M.setup(options)
  options = options or {}
  for name in pairs(options) do
    local known = defaults[name] ~= nil or vim.tbl_contains(server.OPTIONS, name)
    assert(known, ("tokend: there is no option %q"):format(name))
  end
  local unmapped = options.accept_key == false and { accept_word_key = false, accept_line_key = false } or {}
  local config = vim.tbl_extend("force", defaults, unmapped, options)
  suggest.configure(config)
  server.configure(config)
  create_autocommands()
  create_commands()
  for group, link in pairs(highlights) do
    vim.cmd(("highlight default link %s %s"):format(group, link))
  end
end

return M
