// VS Code starts language servers only from extensions. This one starts `tokend lsp`, and asks for instructions.

const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

async function rewriteSelection() {
  const editor = vscode.window.activeTextEditor;
  const instruction = editor && (await vscode.window.showInputBox({ prompt: "Rewrite the selection as follows" }));
  if (!instruction) return;
  const params = {
    textDocument: client.code2ProtocolConverter.asTextDocumentIdentifier(editor.document),
    range: client.code2ProtocolConverter.asRange(editor.selection),
    instruction,
  };
  const progress = { location: vscode.ProgressLocation.Notification, title: "tokend: rewriting", cancellable: true };
  await vscode.window.withProgress(progress, async (_, token) => {
    const result = await client.sendRequest("tokend/rewrite", params, token).catch((error) => {
      if (!token.isCancellationRequested) throw error;
    });
    if (token.isCancellationRequested) return;
    if (!result.range) throw new Error("tokend: the selection changed during the rewrite, so it was left alone");
    const edit = new vscode.WorkspaceEdit();
    edit.replace(editor.document.uri, client.protocol2CodeConverter.asRange(result.range), result.text);
    await vscode.workspace.applyEdit(edit);
  });
}

exports.activate = (context) => {
  const settings = vscode.workspace.getConfiguration("tokend");
  const [command, ...args] = settings.get("command");
  const documentSelector = [{ scheme: "file" }, { scheme: "untitled" }];
  const initializationOptions = settings.get("options");
  client = new LanguageClient("tokend", "tokend", { command, args }, { documentSelector, initializationOptions });
  context.subscriptions.push(vscode.commands.registerCommand("tokend.rewriteSelection", rewriteSelection));
  return client.start();
};

exports.deactivate = () => client?.stop();
